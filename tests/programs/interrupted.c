// Allocator calls that a signal interrupts, on the C library's own allocator. A fault makes the signal
// arrive at a known moment, when the allocator holds no lock.
#include "counted.h"
#include <execinfo.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>

enum { PAGE = 1 << 16, STACK = 1 << 18, ROUNDS = 300 };

static char *trap;
static sigjmp_buf way_out;
static volatile int leaves;
static struct block resized;

// With RAW_CALL, no symbol tells that the program has a signal stack.
static void use_signal_stack(void *start) {
    stack_t stack = {.ss_sp = start, .ss_size = STACK};
#ifdef RAW_CALL
    REQUIRE(syscall(SYS_sigaltstack, &stack, NULL) == 0);
#else
    REQUIRE(sigaltstack(&stack, NULL) == 0);
#endif
}

FRAME static void in_handler(void) { COUNT(malloc(200), 200); }
FRAME static void briefly_in_handler(void) { release(COUNT(malloc(300), 300)); }

FRAME static void resize_in_handler(void) {
    size_t size = resized.size + 40;
    forget(resized);
    resized = COUNT(realloc(resized.at, size), size);
}

#ifdef SWITCHES
static char *high_stack;

// A coroutine allocates, on a stack above the interrupted call.
static void also_in_handler(void) {
    ucontext_t here, there;
    getcontext(&there);
    there.uc_stack = (stack_t){.ss_sp = high_stack, .ss_size = STACK};
    there.uc_link = &here;
    makecontext(&there, in_handler, 0);
    swapcontext(&here, &there);
}
#elif defined LOOKS_BACK
// The walk has to pass the interrupted call, and reach main.
static void also_in_handler(void) {
    void *frames[32];
    int found = backtrace(frames, LENGTH(frames));
    REQUIRE(!trap || found >= 8);
}
#else
static void also_in_handler(void) {}
#endif

static void on_fault(int signal) {
    (void)signal;
    REQUIRE(mprotect(trap, PAGE, PROT_READ | PROT_WRITE) == 0);
    if (leaves)
        siglongjmp(way_out, 1);
    also_in_handler();
    in_handler();
    briefly_in_handler();
    resize_in_handler();
}

static void on_tick(int signal) {
    (void)signal;
    briefly_in_handler();
}

static void prepare(void) {
#ifdef LOOKS_BACK
    also_in_handler(); // The first call loads a library.
#endif
    REQUIRE(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_fault, .sa_flags = SA_ONSTACK}, NULL) == 0);
    REQUIRE(sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_tick, .sa_flags = SA_ONSTACK}, NULL) == 0);
}

static void arm_trap(void *address) {
    trap = (char *)((uintptr_t)address & -(uintptr_t)sysconf(_SC_PAGESIZE));
    REQUIRE(mprotect(trap, PAGE, PROT_NONE) == 0);
}

// It faults as it stores its result.
FRAME static void faulting_call(void) {
    static _Alignas(PAGE) void *out[PAGE / sizeof(void *)];
    arm_trap(out);
    REQUIRE(posix_memalign(out, 64, 100) == 0);
    COUNT(out[0], 100);
}

FRAME static struct block large(void) { return COUNT(malloc(4 << 20), 4 << 20); }

// It faults as it reads the old block's header.
FRAME static struct block faulting_resize(struct block old) {
    arm_trap(old.at);
    void *at = realloc(old.at, 5 << 20);
    forget(old);
    return COUNT(at, 5 << 20);
}

FRAME static void handlers(void) {
#ifdef SWITCHES
    char stack[STACK];
    high_stack = stack;
#endif
    // A block this large has pages of its own, whatever was freed before.
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
    for (int round = 0; round < ROUNDS; round++) {
        faulting_call();
        release(faulting_resize(large()));
    }
}

// The signal stack lies above the frames that the signals interrupt.
FRAME static void handlers_above(void) {
    char stack[STACK];
    use_signal_stack(stack);
    handlers();
    NO_TAIL_CALL();
}

FRAME static void interruptible(void) { release(COUNT(malloc(32), 32)); }

// Both sizes come from the thread's cache, each from a list of its own.
FRAME static void timer_above(void) {
    char stack[STACK];
    use_signal_stack(stack);
    interruptible();
    briefly_in_handler();
    setitimer(ITIMER_REAL, &(struct itimerval){{0, amount}, {0, amount}}, NULL);
    for (int round = 0; round < 100 * ROUNDS; round++)
        interruptible();
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

// The child is not traced, but has its parent's breakpoints.
FRAME static void child_above(void) {
    int status;
    pid_t child = fork();
    if (!child) {
        handlers_above();
        _exit(0);
    }
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    interruptible();
}

FRAME static void afterwards(void) { COUNT(malloc(1000), 1000); }

// Most of each frame is never written, so whatever an earlier call left there stays.
FRAME static void descend(int depth, void (*job)(void)) {
    volatile char room[200];
    room[0] = 0;
    depth ? descend(depth - 1, job) : job();
    room[0]++;
}

static struct block timed_out;
FRAME static void resize_that_times_out(void) { faulting_resize(timed_out); }

// The calls that follow are above the one that was left, beside it and below it.
FRAME static void timeouts(void) {
    leaves = 1;
    timed_out = large();
    for (volatile int depth = 0; depth < 9; depth++) {
        if (!sigsetjmp(way_out, 1))
            descend(4, resize_that_times_out);
        for (int round = 0; round < ROUNDS; round++)
            descend(depth, afterwards);
    }
    release(timed_out);
}

SCENARIOS({"handlers", handlers, prepare}, {"handlers_above", handlers_above, prepare},
          {"timer_above", timer_above, prepare}, {"child_above", child_above, prepare},
          {"timeouts", timeouts, prepare})
