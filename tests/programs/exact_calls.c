// Every allocator function, and its odd cases, on one thread.
#include "counted.h"

// C23 has these; glibc only from 2.43.
extern void free_sized(void *, size_t) __attribute__((weak));
extern void free_aligned_sized(void *, size_t, size_t) __attribute__((weak));

#if defined __GLIBC__ && __GLIBC_MINOR__ < 26
#define reallocarray(block, count, size) realloc(block, count > SIZE_MAX / size ? SIZE_MAX / 2 + 1 : count * size)
#endif

static volatile size_t too_much = SIZE_MAX / 2 + 1;

FRAME static struct block by_malloc(size_t size) { return COUNT(malloc(size), size); }
FRAME static struct block by_calloc(size_t size) { return COUNT(calloc(size, 4), size * 4); }
FRAME static struct block by_aligned_alloc(size_t size) { return COUNT(aligned_alloc(64, size), size); }
FRAME static struct block by_memalign(size_t size) { return COUNT(memalign(256, size), size); }
// glibc passes this one on to malloc.
FRAME static struct block by_small_memalign(size_t size) { return COUNT(memalign(8, size), size); }
FRAME static struct block by_valloc(size_t size) { return COUNT(valloc(size), size); }
FRAME static struct block by_pvalloc(size_t size) { return COUNT(pvalloc(size), size); }

FRAME static struct block by_posix_memalign(size_t alignment, size_t size, void *left_on_failure) {
    void *at = left_on_failure;
    int error = posix_memalign(&at, alignment, size);
    return COUNT(error ? NULL : at, size);
}

FRAME static struct block by_realloc(struct block old, size_t size) {
    struct block new = COUNT(realloc(old.at, size), size);
    return new.at ? (forget(old), new) : old;
}

FRAME static struct block by_reallocarray(struct block old, size_t size) {
    struct block new = COUNT(reallocarray(old.at, size, 6), size * 6);
    return new.at ? (forget(old), new) : old;
}

static void functions(void) {
    for (size_t i = 1; i <= 60; i++) {
        size_t size = i % 20 ? i * 37 : 300000 + i; // The large ones are mapped.
        struct block blocks[] = {
            by_malloc(size),
            by_calloc(size),
            by_aligned_alloc(size * 64),
            by_memalign(size),
            by_small_memalign(size),
            by_valloc(size),
            by_pvalloc(size),
            by_posix_memalign(i % 2 ? 8 : 128, size, NULL),
            by_realloc(by_malloc(size), size * 3),
            by_realloc(by_calloc(size), size),
            by_reallocarray(by_malloc(size), size),
        };
        for (size_t j = 0; j < LENGTH(blocks); j++)
            if ((i + j) % 3)
                release(blocks[j]);
    }
}

static void edge_cases(void) {
    for (int i = 0; i < 10; i++) {
        free(NULL);
        by_malloc(0);
        release(by_calloc(0));
        by_realloc((struct block){0}, 70);
        by_realloc((struct block){0}, 0);
        release(by_reallocarray((struct block){0}, 5));
        by_realloc(by_malloc(90), 90);

        struct block doomed = by_malloc(50);
        REQUIRE(realloc(doomed.at, 0) == NULL);
        forget(doomed);

        struct block sized = by_malloc(24), aligned = by_aligned_alloc(128);
        forget(sized), forget(aligned);
        free_sized ? free_sized(sized.at, 24) : free(sized.at);
        free_aligned_sized ? free_aligned_sized(aligned.at, 64, 128) : free(aligned.at);
    }
}

static void failures(void) {
    for (int i = 0; i < 10; i++) {
        struct block kept = by_malloc(1000 + i);
        by_malloc(too_much);
        by_calloc(too_much + 1); // The product wraps to 4.
        by_memalign(too_much), by_aligned_alloc(too_much), by_valloc(too_much), by_pvalloc(too_much);
        by_posix_memalign(3, 100, kept.at);
        by_posix_memalign(64, too_much, kept.at);
        by_realloc((struct block){0}, too_much);
        REQUIRE(by_realloc(kept, too_much).at == kept.at);
        REQUIRE(by_reallocarray(kept, too_much + 1).at == kept.at);
        if (i % 2)
            release(kept);
    }
    REQUIRE(failed_allocs == 110);
}

static struct block early[90];

static void allocate_early(void) {
    for (size_t i = 0; i < LENGTH(early); i++)
        early[i] = (struct block){.at = malloc(100)};
}

static void earlier_blocks(void) {
    for (size_t i = 0; i < LENGTH(early); i += 3) {
        release(early[i]);
        by_malloc(100); // At the address just freed.
        by_realloc(early[i + 1], 500);
    }
}

// Never touched, so these take only address space.
static void many_gigabytes(void) {
    for (int i = 0; i < 100; i++) {
        struct block block = by_malloc(64 << 20);
        REQUIRE(block.at);
        if (i % 10 == 0)
            release(block);
    }
}

static void one_vast_block(void) {
    REQUIRE(by_malloc((4ull << 30) + 5).at);
    release(by_realloc(by_calloc(10), (4ull << 30) + 7));
}

// The allocator keeps the holes, and none of them is a leak.
static void holes(void) {
    static struct block blocks[2000];
    for (size_t i = 0; i < LENGTH(blocks); i++)
        blocks[i] = i % 100 == 99 ? by_calloc(4) : by_malloc(4000);
    for (size_t i = 0; i < LENGTH(blocks); i++)
        if (i % 100 != 99)
            release(blocks[i]);
}

// For a trace of 100 to 200 bytes: only the blocks in that range are counted.
static void size_range(void) {
    for (int i = 0; i < 10; i++) {
        REQUIRE(malloc(99) && malloc(201) && calloc(101, 2));
        by_malloc(100), by_malloc(200), by_calloc(30);
        release(by_malloc(150));
        by_realloc((struct block){.at = malloc(10)}, 120);
        struct block leaving = by_malloc(130);
        REQUIRE(realloc(leaving.at, 5000));
        forget(leaving);
    }
}

static void old_and_young(void) {
    by_malloc(111);
    await_start();
    by_calloc(222);
}

SCENARIOS({"functions", functions}, {"edge-cases", edge_cases}, {"failures", failures},
          {"earlier-blocks", earlier_blocks, allocate_early}, {"many-gigabytes", many_gigabytes},
          {"one-vast-block", one_vast_block}, {"holes", holes}, {"size-range", size_range},
          {"old-and-young", old_and_young})
