// Patterns that a biased sampler gets wrong. `amount` is the number of rounds.
#include "counted.h"

#include <sys/mman.h>

#define SITE(name) \
    FRAME static struct block name(size_t size) { return COUNT(malloc(size), size); }
SITE(first)
SITE(second)
SITE(third)
SITE(fourth)

// Each round is 4 calls and 4096 bytes, so a fixed stride of either would always land on one site.
static void periodic(void) {
    for (long i = 0; i < amount; i++) {
        first(256);
        release(second(768));
        release(third(1024));
        release(fourth(2048));
    }
}

// One site has tiny and large blocks, so a weight taken from its average size would be wrong.
static void mixed(void) {
    uint64_t random = 1;
    for (long i = 0; i < amount; i++) {
        struct block block = first(next_random(&random) % 10 ? 200 : 20000);
        if (next_random(&random) % 2)
            release(block);
        release(second(16 << next_random(&random) % 10));
        // At a mean of 8 KiB about a hundred of these go unsampled. With far fewer, their number would not be
        // normally distributed, and a bound of six standard errors would often fail.
        if (i % 15 == 0)
            release(third(40000));
    }
}

// Each of these may get its block from another function, which must not be a second chance.
FRAME static struct block by_realloc(size_t size) { return COUNT(realloc(NULL, size), size); }
FRAME static struct block by_calloc(size_t size) { return COUNT(calloc(size, 1), size); }
FRAME static struct block by_memalign(size_t size) { return COUNT(memalign(8, size), size); }
FRAME static struct block by_posix_memalign(size_t size) {
    void *at;
    return COUNT(posix_memalign(&at, 8, size) ? NULL : at, size);
}

#ifdef OPERATORS
void *_Znwm(size_t), *_ZnwmSt11align_val_t(size_t, size_t);
FRAME static struct block by_new(size_t size) { return COUNT(_Znwm(size), size); }
FRAME static struct block by_aligned_new(size_t size) { return COUNT(_ZnwmSt11align_val_t(size, 64), size); }
#endif

static void nested(void) {
    for (long i = 0; i < amount; i++) {
        release(by_realloc(256)), release(by_calloc(256)), release(by_memalign(256)), by_posix_memalign(256);
#ifdef OPERATORS
        by_new(256), by_aligned_new(256);
#endif
    }
}

FRAME static struct block resized(struct block old, size_t size) {
    forget(old);
    return COUNT(realloc(old.at, size), size);
}

// The threads of a crew swap blocks, and resize or free each other's.
static struct { pthread_mutex_t lock; struct block block; } shelves[1 << 14];

static void swap_and_resize(long index) {
    uint64_t random = index + 1;
    for (long i = 0; i < amount; i++) {
        __auto_type shelf = &shelves[next_random(&random) % LENGTH(shelves)];
        pthread_mutex_lock(&shelf->lock);
        shelf->block = resized(shelf->block, 100 + next_random(&random) % 2000);
        pthread_mutex_unlock(&shelf->lock);
    }
}

static struct block passed;

static void pass_on(long index) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    for (long i = 0; i < amount; i++) {
        struct block block = second(1000), taken;
        first(500);
        pthread_mutex_lock(&turn);
        taken = passed, passed = block;
        pthread_mutex_unlock(&turn);
        release(taken);
    }
    (void)index;
}

static void start_storm(void) { start_crew(8, swap_and_resize); }

static void start_crowd(void) {
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 256 << 10);
    pthread_setattr_default_np(&small);
    start_crew(2000, pass_on);
}

static void run_crowd(void) { run_crew(), release(passed); }

// `amount` blocks of 64 KiB that are never touched stay live, while as many come and go.
static void vast(void) {
    struct block *blocks = mmap(NULL, amount * sizeof *blocks, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (long i = 0; i < amount; i++)
        first(64 << 10), blocks[i] = second(16 << 10);
    for (long i = 0; i < amount; i++)
        release(blocks[i]);
}

static void many(void) {
    for (long i = 0; i < amount; i++)
        first(24);
}

SCENARIOS({"periodic", periodic}, {"mixed", mixed}, {"nested", nested}, {"storm", run_crew, start_storm},
          {"crowd", run_crowd, start_crowd}, {"vast", vast}, {"many", many})
