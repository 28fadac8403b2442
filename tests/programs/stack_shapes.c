// Stacks that are hard to walk. `amount` is the number of allocations.
#include "counted.h"

#include <alloca.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

FRAME static void leaf(size_t size) { COUNT(malloc(size), size); }

static inline __attribute__((always_inline)) void repeat(void (*function)(void)) {
    for (long i = 0; i < amount; i++) {
        function();
        usleep(500);
    }
}

// The empty statement makes the compiler keep the whole array.
#define WITH_ARRAY(name, declaration, call)        \
    FRAME static void name(void) {                 \
        declaration;                               \
        __asm__ volatile("" ::"r"(array) : "memory"); \
        call;                                      \
        __asm__ volatile("" ::"r"(array) : "memory"); \
    }

static unsigned turn;

WITH_ARRAY(large, char array[70000], leaf(10))
WITH_ARRAY(vast, char array[2 << 20], large())
WITH_ARRAY(variable, char *array = alloca(16 + turn++ % 7 * 3000), leaf(10))
WITH_ARRAY(realigned, _Alignas(256) char array[100], variable())
WITH_ARRAY(both, _Alignas(256) char array[100]; __asm__ volatile("" ::"r"(alloca(turn % 64 + 1))), realigned())

FRAME static void huge_frames(void) { repeat(vast); }
FRAME static void dynamic_frames(void) { repeat(both); }

// Frames of nearly 4 MiB and less, filled with text, with addresses and with zeros.
#define FILLED(name, bytes, value, call) \
    WITH_ARRAY(name, uintptr_t array[(bytes) / 8]; for (size_t i = 0; i < LENGTH(array); i++) array[i] = (value), call)

FRAME static void burst(void) {
    for (long i = 0; i < amount; i++)
        leaf(10);
}

FILLED(of_text, (4 << 20) - 256, 0x2020202020202020 + i, burst())
FILLED(of_addresses, 1 << 20, (uintptr_t)leaf + i, of_text())
FILLED(of_zeros, 2 << 20, 0, of_addresses())

FRAME static void used_frames(void) {
    of_zeros();
    NO_TAIL_CALL();
}

FILLED(of_some_addresses, 100 << 10, (uintptr_t)leaf + i, burst())

// Code that is unmapped voids every rule, those installed before the trace too.
FRAME static void unforeseen(void) {
    void *code = mmap(NULL, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    free(malloc(1));
    REQUIRE(munmap(code, 1) == 0);
    of_some_addresses();
}

FILLED(of_much_text, 600 << 10, 0x2020202020202020, (burst(), unforeseen()))

static void used_frames_in_thread(long) { used_frames(); }

static void start_roomy_thread(void) {
    pthread_attr_t roomy;
    pthread_attr_init(&roomy);
    REQUIRE(pthread_attr_setstacksize(&roomy, 16 << 20) == 0 && pthread_setattr_default_np(&roomy) == 0);
    start_crew(1, used_frames_in_thread);
}

FRAME static void coroutine(void) {
    static char stack[1 << 17];
    ucontext_t back, context;
    REQUIRE(getcontext(&context) == 0);
    context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    context.uc_link = &back;
    makecontext(&context, burst, 0);
    REQUIRE(swapcontext(&back, &context) == 0);
}

FRAME static void handler(int signal) {
    leaf(signal);
    NO_TAIL_CALL();
}

FRAME static void interrupted(void) {
    kill(getpid(), SIGUSR1);
    NO_TAIL_CALL();
}

FRAME static void signals(void) { repeat(interrupted); }

// One signal, and after another line `amount` more.
FRAME static void signals_after_one(void) {
    interrupted();
    await_start();
    signals();
    NO_TAIL_CALL();
}

static void install_handler(void) {
    REQUIRE(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL) == 0);
}

static void install_handler_and_stack(void) {
    static char other_stack[1 << 17];
    REQUIRE(sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof other_stack}, NULL) == 0);
    install_handler();
}

FRAME static void descend(int levels) {
    levels > 1 ? descend(levels - 1) : leaf(10);
    NO_TAIL_CALL();
}

// Here `amount` is the depth.
FRAME static void deep(void) {
    for (int i = 0; i < 200; i++)
        descend(amount);
}

FRAME static void in_thread(long thread) {
    for (long i = 0; i < amount; i++)
        leaf(10 + thread);
}

static void start_threads(void) { start_crew(4, in_thread); }

// The turns on the way to each allocation spell its size in binary, lowest bit innermost.
FRAME static void one(size_t size, int bit);

#define TURN(name)                                                          \
    FRAME static void name(size_t size, int bit) {                          \
        bit ? (size >> (bit - 1) & 1 ? one : zero)(size, bit - 1) : leaf(size); \
        NO_TAIL_CALL();                                                     \
    }
TURN(zero)
TURN(one)

// Here `amount` is the number of bits below the leading one.
FRAME static void maze(void) {
    for (size_t size = 1ul << amount; size < 2ul << amount; size++)
        one(size, amount);
}

SCENARIOS({"huge-frames", huge_frames}, {"dynamic-frames", dynamic_frames}, {"signal", signals, install_handler},
          {"signal-stack", signals, install_handler_and_stack}, {"deep", deep},
          {"threads", run_crew, start_threads}, {"maze", maze}, {"used-frames", used_frames},
          {"used-frames-thread", run_crew, start_roomy_thread}, {"coroutine", coroutine},
          {"unforeseen", unforeseen}, {"under-known-frame", of_much_text},
          {"signal-stack-twice", signals_after_one, install_handler_and_stack})
