// Stands in for Google's tcmalloc, which no distribution packages. As there, each function has a name of its
// own, the standard names are aliases, and none calls another.
#include <stdint.h>
#include <string.h>

static char space[1 << 30];
static size_t used;
static volatile size_t frees;

static inline __attribute__((always_inline)) void *take(size_t size, size_t alignment) {
    if (size > sizeof space / 4)
        return NULL;
    size_t *block = (size_t *)(((uintptr_t)space + used + 8 + alignment) & -alignment);
    used = (char *)block - space + size;
    block[-1] = size;
    return block;
}

#define OWN __attribute__((noipa))
#define ALIAS(name, own) __asm__(".globl " #name "\n.type " #name ", %function\n.set " #name ", " #own);

OWN void *TCMallocInternalMalloc(size_t size) { return take(size, 16); }
OWN void *TCMallocInternalMemalign(size_t alignment, size_t size) { return take(size, alignment); }
OWN void *TCMallocInternalAlignedAlloc(size_t alignment, size_t size) { return take(size, alignment); }
OWN void *TCMallocInternalNew(size_t size) { return take(size, 16); }
OWN void *TCMallocInternalNewNothrow(size_t size) { return take(size, 16); }
OWN void *TCMallocInternalNewAligned(size_t size, size_t alignment) { return take(size, alignment); }
OWN void *TCMallocInternalNewAlignedNothrow(size_t size, size_t alignment) { return take(size, alignment); }
OWN void *_Znwm12__hot_cold_t(size_t size) { return take(size, 16); }
OWN void *__alloc_token_1__Znwm(size_t size) { return take(size, 16); }
OWN void *__alloc_token_1__ZnwmRKSt9nothrow_t(size_t size) { return take(size, 16); }
OWN void *__alloc_token_1_malloc(size_t size) { return take(size, 16); }

OWN void *TCMallocInternalCalloc(size_t count, size_t size) {
    return __builtin_mul_overflow(count, size, &size) ? NULL : take(size, 16);
}

OWN void *TCMallocInternalRealloc(size_t *old, size_t size) {
    void *block = take(size, 16);
    return block && old ? memcpy(block, old, old[-1] < size ? old[-1] : size) : block;
}

OWN int TCMallocInternalPosixMemalign(void **out, size_t alignment, size_t size) {
    return !(*out = take(size, alignment));
}

struct sized {
    void *block;
    size_t size;
};

OWN struct sized __size_returning_new(size_t size) { return (struct sized){take(size, 16), size}; }
OWN struct sized tcmalloc_size_returning_operator_new_nothrow(size_t size) {
    return (struct sized){take(size, 16), size};
}
OWN struct sized TCMallocInternalAllocAtLeast(size_t size) { return (struct sized){take(size, 16), size}; }

OWN void TCMallocInternalFree(void) { frees++; }
OWN void TCMallocInternalDelete(void) { frees++; }
OWN void TCMallocInternalDeleteSized(void) { frees++; }
OWN void TCMallocInternalDeleteAligned(void) { frees++; }
OWN void TCMallocInternalDeleteSizedAligned(void) { frees++; }

ALIAS(malloc, TCMallocInternalMalloc)
ALIAS(calloc, TCMallocInternalCalloc)
ALIAS(realloc, TCMallocInternalRealloc)
ALIAS(memalign, TCMallocInternalMemalign)
ALIAS(aligned_alloc, TCMallocInternalAlignedAlloc)
ALIAS(posix_memalign, TCMallocInternalPosixMemalign)
ALIAS(alloc_at_least, TCMallocInternalAllocAtLeast)
ALIAS(free, TCMallocInternalFree)
ALIAS(_Znwm, TCMallocInternalNew)
ALIAS(_Znam, TCMallocInternalNew)
ALIAS(_ZnwmRKSt9nothrow_t, TCMallocInternalNewNothrow)
ALIAS(_ZnamRKSt9nothrow_t, TCMallocInternalNewNothrow)
ALIAS(_ZnwmSt11align_val_t, TCMallocInternalNewAligned)
ALIAS(_ZnamSt11align_val_tRKSt9nothrow_t, TCMallocInternalNewAlignedNothrow)
ALIAS(_ZdlPv, TCMallocInternalDelete)
ALIAS(_ZdaPv, TCMallocInternalDelete)
ALIAS(_ZdlPvRKSt9nothrow_t, TCMallocInternalDelete)
ALIAS(_ZdlPvm, TCMallocInternalDeleteSized)
ALIAS(_ZdaPvm, TCMallocInternalDeleteSized)
ALIAS(_ZdaPvSt11align_val_t, TCMallocInternalDeleteAligned)
ALIAS(_ZdlPvmSt11align_val_t, TCMallocInternalDeleteSizedAligned)
