// Calls every function of an allocator, on its fast and its slow paths.
//
// -DJEMALLOC, -DTCMALLOC, -DGOOGLE_TCMALLOC, -DTBBMALLOC or -DMIMALLOC adds that allocator's own functions,
// and -DOPERATORS those of C++, by their symbols. -DPREFIX goes before the names of the C functions.
#include "counted.h"

#ifndef PREFIX
#define PREFIX
#endif
#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define P(name) JOIN(PREFIX, name)

void *P(malloc)(size_t), *P(calloc)(size_t, size_t), *P(realloc)(void *, size_t), P(free)(void *);
void *P(memalign)(size_t, size_t), *P(aligned_alloc)(size_t, size_t);
int P(posix_memalign)(void **, size_t, size_t);

static const size_t sizes[] = {64, 64, 64, 192, 1024, 4096, 40000, 320000, 5 << 20};
static volatile size_t too_much = SIZE_MAX / 2 - 4095;

// Makes a site that allocates each size twice, and frees one of the two.
#define SITE(name, allocation, deallocation)                                \
    FRAME static void by_##name(void) {                                     \
        for (size_t i = 0; i < 2 * LENGTH(sizes); i++) {                    \
            size_t n = sizes[i / 2];                                        \
            void *p = allocation;                                           \
            struct block block = COUNT(p, n);                               \
            REQUIRE(p);                                                     \
            if (i % 2)                                                      \
                forget(block), deallocation;                                \
        }                                                                   \
        NO_TAIL_CALL();                                                     \
    }                                                                       \
    static void (*const run_##name)(void) __attribute__((used, section("cases"))) = by_##name;

extern void (*const __start_cases[])(void), (*const __stop_cases[])(void);

FRAME static void *to_resize(void) {
    struct block block = COUNT(P(malloc)(128), 128);
    forget(block);
    return block.at;
}

#define THROUGH_POINTER(function) ({ void *out = NULL; function(&out, 256, n); out; })

SITE(malloc, P(malloc)(n), P(free)(p))
SITE(calloc, P(calloc)(n / 8, 8), P(free)(p))
SITE(realloc, P(realloc)(to_resize(), n), P(free)(p))
SITE(realloc_of_null, P(realloc)(NULL, n), P(free)(p))
SITE(memalign, P(memalign)(128, n), P(free)(p))
SITE(aligned_alloc, P(aligned_alloc)(64, n), P(free)(p))
SITE(posix_memalign, THROUGH_POINTER(P(posix_memalign)), P(free)(p))

#ifdef JEMALLOC
void *P(mallocx)(size_t, int), *P(rallocx)(void *, size_t, int), P(dallocx)(void *, int);
void P(sdallocx)(void *, size_t, int);
size_t P(xallocx)(void *, size_t, size_t, int);
enum { ZERO = 0x40, NO_TCACHE = 0x100 };

SITE(mallocx, P(mallocx)(n, 0), P(dallocx)(p, 0))
SITE(mallocx_with_flags, P(mallocx)(n, ZERO | NO_TCACHE), P(sdallocx)(p, n, NO_TCACHE))
SITE(rallocx, P(rallocx)(to_resize(), n, 0), P(sdallocx)(p, n, 0))

FRAME static void by_xallocx(void) {
    void *p = to_resize();
    REQUIRE(COUNT(P(xallocx)(p, 120, 0, 0) >= 120 ? p : NULL, 120).at);
    REQUIRE(P(xallocx)(p, 1 << 20, 0, 0) < 1 << 20);
    failed_allocs++;
}
static void (*const run_xallocx)(void) __attribute__((used, section("cases"))) = by_xallocx;
#endif

#ifdef TCMALLOC
void *tc_malloc(size_t), *tc_malloc_skip_new_handler(size_t), *tc_new(size_t), tc_delete(void *);
void tc_free(void *), tc_free_sized(void *, size_t);

SITE(tc_malloc, tc_malloc(n), tc_free_sized(p, n))
SITE(tc_malloc_skip_new_handler, tc_malloc_skip_new_handler(n), tc_free(p))
SITE(tc_new, tc_new(n), tc_delete(p))
#endif

#ifdef GOOGLE_TCMALLOC
struct sized {
    void *block;
    size_t size;
} __size_returning_new(size_t), alloc_at_least(size_t);
void *_Znwm12__hot_cold_t(size_t, char), *__alloc_token_1__Znwm(size_t), *__alloc_token_1_malloc(size_t);

SITE(size_returning_new, __size_returning_new(n).block, free(p))
SITE(alloc_at_least, alloc_at_least(n).block, free(p))
SITE(hot_cold_new, _Znwm12__hot_cold_t(n, 0), free(p))
SITE(new_with_token, __alloc_token_1__Znwm(n), free(p))
SITE(malloc_with_token, __alloc_token_1_malloc(n), free(p))
#endif

#ifdef TBBMALLOC
void *scalable_malloc(size_t), *scalable_calloc(size_t, size_t), *scalable_realloc(void *, size_t);
void *scalable_aligned_malloc(size_t, size_t), *scalable_aligned_realloc(void *, size_t, size_t);
void scalable_free(void *), scalable_aligned_free(void *);
int scalable_posix_memalign(void **, size_t, size_t);

SITE(scalable_malloc, scalable_malloc(n), scalable_free(p))
SITE(scalable_calloc, scalable_calloc(n / 8, 8), scalable_free(p))
SITE(scalable_realloc, scalable_realloc(to_resize(), n), scalable_free(p))
SITE(scalable_aligned_malloc, scalable_aligned_malloc(n, 512), scalable_aligned_free(p))
SITE(scalable_aligned_realloc, scalable_aligned_realloc(to_resize(), n, 512), scalable_aligned_free(p))
SITE(scalable_posix_memalign, THROUGH_POINTER(scalable_posix_memalign), scalable_free(p))
#endif

#ifdef MIMALLOC
#include <mimalloc.h>

#if MI_MALLOC_VERSION >= 30700
#define mi_heap_get_backing mi_heap_main
#define THEAP mi_theap_get_default()
#define mi_recalloc(block, count, size) mi_recalloc_sized(block, 128 / size, count, size)
static size_t usable;

SITE(mi_umalloc, mi_umalloc(n, &usable), mi_ufree(p, &usable))
SITE(mi_uzalloc_aligned, mi_uzalloc_aligned(n, 512, &usable), mi_free_sized_aligned(p, n, 512))
SITE(mi_ucalloc, mi_ucalloc(n / 8, 8, &usable), mi_free_sized(p, n))
SITE(mi_urealloc, mi_urealloc(to_resize(), n, &usable, &usable), mi_free(p))
SITE(mi_malloc_reserve, mi_malloc_reserve(n, 2 * n), mi_free(p))
SITE(mi_rezalloc_sized, mi_rezalloc_sized(to_resize(), 128, n), mi_free(p))
SITE(mi_wmalloc_small, mi_wmalloc_small((n = n % 1024 + 8) / 8), mi_free_small_nonnull(p))
SITE(mi_theap_wzalloc_small, mi_theap_wzalloc_small(THEAP, (n = n % 1024 + 8) / 8), mi_free_small_local(p))
SITE(mi_theap_malloc, mi_theap_malloc(THEAP, n), mi_free(p))
SITE(mi_theap_calloc, mi_theap_calloc(THEAP, n / 8, 8), mi_free(p))
SITE(mi_theap_zalloc_aligned, mi_theap_zalloc_aligned(THEAP, n, 512), mi_free_aligned_sized(p, 512, n))
SITE(mi_theap_realloc, mi_theap_realloc(THEAP, to_resize(), n), mi_free(p))
SITE(mi_theap_rezalloc_sized, mi_theap_rezalloc_sized(THEAP, to_resize(), 128, n), mi_free(p))
SITE(mi_theap_alloc_new_n, mi_theap_alloc_new_n(THEAP, n / 8, 8), mi_free(p))
#endif

SITE(mi_malloc, mi_malloc(n), mi_free(p))
SITE(mi_zalloc, mi_zalloc(n), mi_free_size(p, n))
SITE(mi_mallocn, mi_mallocn(n / 8, 8), mi_cfree(p))
SITE(mi_malloc_aligned, mi_malloc_aligned(n, 512), mi_free_aligned(p, 512))
SITE(mi_calloc_aligned, mi_calloc_aligned(n / 8, 8, 512), mi_free_size_aligned(p, n, 512))
SITE(mi_recalloc, mi_recalloc(to_resize(), n / 8, 8), mi_free(p))
SITE(mi_reallocf, mi_reallocf(to_resize(), n), mi_free(p))
SITE(mi_heap_malloc, mi_heap_malloc(mi_heap_get_backing(), n), mi_free(p))
SITE(mi_heap_realloc, mi_heap_realloc(mi_heap_get_backing(), to_resize(), n), mi_free(p))
SITE(mi_heap_reallocf, mi_heap_reallocf(mi_heap_get_backing(), to_resize(), n), mi_free(p))
SITE(mi_heap_alloc_new, mi_heap_alloc_new(mi_heap_get_backing(), n), mi_free(p))
SITE(mi_heap_alloc_new_n, mi_heap_alloc_new_n(mi_heap_get_backing(), n / 8, 8), mi_free(p))
SITE(mi_new, mi_new(n), mi_free(p))
SITE(mi_new_n, mi_new_n(n / 8, 8), mi_free(p))
SITE(mi_new_realloc, mi_new_realloc(to_resize(), n), mi_free(p))

// A string that takes this many bytes with its terminator.
static const char *text(size_t size) {
    static char letters[8 << 20];
    return memset(letters + sizeof letters - size, 'x', size - 1);
}

SITE(mi_strdup, mi_strdup(text(n)), mi_free(p))
SITE(mi_strndup, mi_strndup(text(n + 9), n - 1), mi_free(p))
SITE(mi_heap_strdup, mi_heap_strdup(mi_heap_get_backing(), text(n)), mi_free(p))
SITE(mi_heap_strndup, mi_heap_strndup(mi_heap_get_backing(), text(n), n + 9), mi_free(p))

// The probe reads a string in pieces, so every place of its end within one matters.
FRAME static void by_every_length(void) {
    for (size_t n = 1; n < 1100; n++)
        REQUIRE(COUNT(mi_strdup(text(n)), n).at);
}
static void (*const run_every_length)(void) __attribute__((used, section("cases"))) = by_every_length;
#endif

#ifdef OPERATORS
void *_Znwm(size_t), *_Znam(size_t), *_ZnwmRKSt9nothrow_t(size_t, void *), *_ZnamRKSt9nothrow_t(size_t, void *);
void *_ZnwmSt11align_val_t(size_t, size_t), *_ZnamSt11align_val_tRKSt9nothrow_t(size_t, size_t, void *);
void _ZdlPv(void *), _ZdaPv(void *), _ZdlPvm(void *, size_t), _ZdaPvm(void *, size_t);
void _ZdlPvRKSt9nothrow_t(void *, void *), _ZdaPvSt11align_val_t(void *, size_t);
void _ZdlPvmSt11align_val_t(void *, size_t, size_t);
static char nothrow;

SITE(new, _Znwm(n), _ZdlPv(p))
SITE(new_and_sized_delete, _Znwm(n), _ZdlPvm(p, n))
SITE(new_array, _Znam(n), _ZdaPv(p))
SITE(new_nothrow, _ZnwmRKSt9nothrow_t(n, &nothrow), _ZdlPvRKSt9nothrow_t(p, &nothrow))
SITE(new_array_nothrow, _ZnamRKSt9nothrow_t(n, &nothrow), _ZdaPvm(p, n))
SITE(new_aligned, _ZnwmSt11align_val_t(n, 64), _ZdlPvmSt11align_val_t(p, n, 64))
SITE(new_array_aligned, _ZnamSt11align_val_tRKSt9nothrow_t(n, 64, &nothrow), _ZdaPvSt11align_val_t(p, 64))
#endif

FRAME static void failures(void) {
    struct block kept = COUNT(P(malloc)(48), 48);
    REQUIRE(!P(malloc)(too_much) && !P(calloc)(too_much, 16) && !P(realloc)(kept.at, too_much));
    failed_allocs += 3;
    P(free)(NULL);
}

static void everything(void) {
    for (void (*const *run)(void) = __start_cases; run < __stop_cases; run++)
        (*run)();
    failures();
}

SCENARIOS({"everything", everything})
