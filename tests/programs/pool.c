// A pool that cuts buffers from chunks that it gets from malloc. It may have to wait for a chunk, and
// then lets another coroutine run.
#include "counted.h"

#include <ucontext.h>

struct pool {
    char *next, *end;
    void *returned;
};

static struct pool pool;
static ucontext_t scheduler, coroutines[3], *running;

FRAME void *pool_get(struct pool *pool, size_t size) {
    if (running)
        swapcontext(running, &scheduler);
    if (size > 4096)
        return NULL;
    if (pool->end - pool->next < (long)size) {
        pool->next = malloc(16384);
        pool->end = pool->next + 16384;
    }
    pool->next += size;
    return pool->next - size;
}

FRAME void pool_put(struct pool *pool, void *buffer) { pool->returned = buffer; }

FRAME static struct block borrow(size_t size) { return COUNT(pool_get(&pool, size), size); }

static void use_pool(int first_size) {
    for (int i = 0; i < 40; i++) {
        struct block buffer = borrow(first_size + i);
        if (i % 4)
            forget(buffer), pool_put(&pool, buffer.at);
    }
}

static void plainly(void) { use_pool(1000), borrow(5000); }

static int unfinished = LENGTH(coroutines);
static void coroutine(int first_size) { use_pool(first_size), unfinished--; }

static void make_coroutines(void) {
    static char stacks[LENGTH(coroutines)][1 << 16];
    for (size_t i = 0; i < LENGTH(coroutines); i++) {
        getcontext(&coroutines[i]);
        coroutines[i].uc_stack = (stack_t){.ss_sp = stacks[i], .ss_size = sizeof stacks[i]};
        coroutines[i].uc_link = &scheduler;
        makecontext(&coroutines[i], (void (*)(void))coroutine, 1, 500 * (i + 1));
    }
}

// Each runs until it is inside the pool, so that three calls are under way at once.
static void one_round(void) {
    for (size_t i = 0; i < LENGTH(coroutines); i++)
        swapcontext(&scheduler, running = &coroutines[i]);
}

static void in_coroutines(void) {
    while (unfinished)
        one_round();
}

static pthread_barrier_t turn;

static void take_turns(long thread) {
    for (int round = 0; round <= 40; round++) {
        if (round % 2 == thread)
            one_round();
        pthread_barrier_wait(&turn);
    }
}

static void start_threads(void) {
    make_coroutines();
    pthread_barrier_init(&turn, NULL, 2);
    start_crew(2, take_turns);
}

SCENARIOS({"plain", plainly}, {"coroutines", in_coroutines, make_coroutines}, {"migrating", run_crew, start_threads})
