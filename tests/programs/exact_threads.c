// Threads that race. `amount` is the number of rounds for each.
#include "counted.h"

enum { THREADS = 16 };

FRAME static struct block small(size_t size) { return COUNT(malloc(size), size); }
FRAME static struct block zeroed(size_t size) { return COUNT(calloc(1, size), size); }

FRAME static struct block aligned(size_t size) {
    void *at;
    REQUIRE(posix_memalign(&at, 64, size) == 0);
    return COUNT(at, size);
}

FRAME static struct block resized(struct block old, size_t size) {
    struct block new = COUNT(realloc(old.at, size), size);
    return new.at ? (forget(old), new) : old;
}

// Each thread has sizes of its own, so a size that goes to another thread's call changes the sums.
static void mix(long thread) {
    for (long i = 0; i < amount; i++) {
        struct block blocks[] = {small(16 + thread), zeroed(300 + thread * 7), aligned(1000 + thread * 31)};
        for (long j = 0; j < 3; j++)
            if ((i + j) % 11)
                release(blocks[j]);
    }
}

// Each leaves a block on the shelf, and frees the one that another left there.
static void swap(long thread) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct block shelf[4096];
    uint64_t random = thread;
    for (long i = 0; i < amount; i++) {
        struct block mine = thread % 2 ? small(24 + i % 2000) : zeroed(24 + i % 2000);
        struct block *slot = &shelf[next_random(&random) % LENGTH(shelf)];
        pthread_mutex_lock(&lock);
        struct block theirs = *slot;
        *slot = mine;
        pthread_mutex_unlock(&lock);
        release(theirs);
    }
}

// With one arena and sizes beyond the thread caches, an address that realloc frees goes straight to
// another thread.
static void storm(long thread) {
    struct block held[4] = {0};
    uint64_t random = thread;
    for (long i = 0; i < amount; i++) {
        struct block *block = &held[i % LENGTH(held)];
        size_t size = 1100 + next_random(&random) % 8 * 1024;
        *block = resized(*block, i % 50 == 49 ? SIZE_MAX / 2 + 1 : size);
        struct block passing = small(size);
        if (i % 16)
            release(passing);
    }
}

// Counting each call would slow the threads, and spare the collector.
FRAME static void flat_out(long thread) {
    (void)thread;
    struct block last = {0};
    for (long i = 0; i < amount; i++) {
        free(last.at);
        last.at = malloc(32);
    }
    struct site *site = COUNT(last.at, 32).site;
    site->count += amount - 1;
    site->bytes += 32 * (amount - 1);
}

static void hoard(long thread) {
    for (long i = 0; i < amount; i++)
        small(8 + thread + i % 16);
}

// A thread's first call sets up its cache. Some releases of glibc then jump back to the function's entry.
static struct block gifts[THREADS];

static void first_call(long thread) {
    if (thread % 2)
        release(gifts[thread]);
    else
        release(thread % 4 ? small(40) : zeroed(40));
}

static void first_calls(void) {
    for (long thread = 0; thread < THREADS; thread++)
        gifts[thread] = small(24 + thread);
    run_crew();
}

static void start_first_calls(void) { start_crew(THREADS, first_call); }
static void start_mix(void) { start_crew(THREADS, mix); }
static void start_swap(void) { start_crew(THREADS, swap); }
static void start_storm(void) { mallopt(M_ARENA_MAX, 1), start_crew(THREADS, storm); }
static void start_flat_out(void) { start_crew(2, flat_out); }
static void start_hoard(void) { start_crew(1, hoard); }

SCENARIOS({"mix", run_crew, start_mix}, {"swap", run_crew, start_swap}, {"storm", run_crew, start_storm},
          {"flat-out", run_crew, start_flat_out}, {"hoard", run_crew, start_hoard},
          {"first-calls", first_calls, start_first_calls})
