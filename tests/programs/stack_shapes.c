// Stacks that are hard to walk. `amount` is the number of allocations.
#include "counted.h"

#include <alloca.h>
#include <signal.h>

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

FRAME static void handler(int signal) {
    leaf(signal);
    NO_TAIL_CALL();
}

FRAME static void interrupted(void) {
    kill(getpid(), SIGUSR1);
    NO_TAIL_CALL();
}

FRAME static void signals(void) { repeat(interrupted); }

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
          {"threads", run_crew, start_threads}, {"maze", maze})
