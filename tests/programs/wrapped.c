// A program with a malloc of its own in front of glibc's, which does odd things for one size.
// Build it with -fexceptions.
#include "counted.h"
#include <execinfo.h>
#include <setjmp.h>
#include <ucontext.h>

void *__libc_malloc(size_t);
void __libc_free(void *);

enum { ODD_SIZE = 4321, ROUNDS = 200, COROUTINES = 3 };

static void (*volatile odd_thing)(void);

FRAME void *malloc(size_t size) {
    if (size != ODD_SIZE)
        return __libc_malloc(size);
    odd_thing();
    void *block = __libc_malloc(size);
    NO_TAIL_CALL();
    return block;
}

FRAME void free(void *block) { __libc_free(block); }

// The compiler takes it that malloc never unwinds.
static void *(*volatile allocate)(size_t) = malloc;

FRAME static void odd_call(void) { COUNT(allocate(ODD_SIZE), ODD_SIZE); }
FRAME static void plain_call(void) { COUNT(malloc(1000), 1000); }

FRAME static void descend(int depth, void (*job)(void)) {
    volatile char room[40];
    room[0] = 0;
    depth ? descend(depth - 1, job) : job();
    room[0]++;
}

static jmp_buf way_out;
static void leave(void) { longjmp(way_out, 1); }

FRAME static void jump(void) {
    odd_thing = leave;
    for (volatile int depth = 0; depth < 9; depth++) {
        if (!setjmp(way_out))
            descend(4, odd_call);
        for (int round = 0; round < ROUNDS; round++)
            descend(depth, plain_call);
    }
}

static ucontext_t scheduler, coroutines[COROUTINES];
static int running, may_wait = 1;

static void wait_for_turn(void) {
    if (may_wait)
        swapcontext(&coroutines[running], &scheduler);
}

static void coroutine(void) {
    while (may_wait) {
        odd_call();
        plain_call();
    }
}

FRAME static void yield(void) {
    static char stacks[COROUTINES][1 << 16];
    odd_thing = wait_for_turn;
    for (int index = 0; index < COROUTINES; index++) {
        getcontext(&coroutines[index]);
        coroutines[index].uc_stack = (stack_t){.ss_sp = stacks[index], .ss_size = sizeof stacks[index]};
        coroutines[index].uc_link = &scheduler;
        makecontext(&coroutines[index], coroutine, 0);
    }
    uint64_t seed = 1;
    for (int turn = 0; turn < ROUNDS; turn++) {
        running = next_random(&seed) % COROUTINES;
        swapcontext(&scheduler, &coroutines[running]);
        plain_call();
    }
    may_wait = 0;
    for (running = 0; running < COROUTINES; running++)
        swapcontext(&scheduler, &coroutines[running]);
}

static volatile int cleaned;
static void clean(int *unused) { cleaned = !!unused; }

static void be_cancelled(void) {
    pthread_cancel(pthread_self());
    pthread_testcancel();
}

static void *victim(void *unused) {
    __attribute__((cleanup(clean))) int guard = 0;
    odd_call();
    return unused;
}

static void cancel(void) {
    pthread_t thread;
    odd_thing = be_cancelled;
    REQUIRE(pthread_create(&thread, NULL, victim, NULL) == 0 && pthread_join(thread, NULL) == 0);
    REQUIRE(cleaned);
    plain_call();
}

static int frames_seen;

static void count_frames(void) {
    void *frames[32];
    frames_seen = backtrace(frames, LENGTH(frames));
}

static void look_back(void) {
    odd_thing = count_frames;
    descend(8, odd_call);
    REQUIRE(frames_seen > 12);
}

SCENARIOS({"jump", jump, NULL}, {"yield", yield, NULL}, {"cancel", cancel, NULL},
          {"look_back", look_back, count_frames})
