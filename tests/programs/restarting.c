// An allocator whose functions set themselves up and then jump back to their own start, as glibc's
// do from 2.42 on. Build it with -O2, which makes those calls jumps.
#include "counted.h"

static _Alignas(16) char heap[1 << 20];
static size_t used;
static volatile int is_set_up;

FRAME static void *set_up_and_allocate(size_t size) {
    is_set_up = 1;
    return malloc(size);
}

FRAME static void set_up_and_free(void *block) {
    is_set_up = 1;
    free(block);
}

FRAME void *malloc(size_t size) {
    if (!is_set_up)
        return set_up_and_allocate(size);
    used += (size + 15) & -16;
    return heap + sizeof heap - used;
}

FRAME void free(void *block) {
    if (!is_set_up)
        set_up_and_free(block);
}

FRAME static struct block first_call(void) { return COUNT(malloc(24), 24); }

static void work(void) {
    for (int round = 0; round < 10; round++) {
        is_set_up = 0;
        struct block block = first_call();
        is_set_up = 0;
        release(block);
    }
}

SCENARIOS({"work", work, NULL})
