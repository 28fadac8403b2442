// With LIBRARY, a stand-in for jemalloc whose `malloc` has a byte that is no instruction, so that its exits
// cannot be proven. Without, a program that uses it. x86_64 only.
#ifdef LIBRARY
#include <stddef.h>

static _Alignas(16) char heap[1 << 20];
static size_t used;

__attribute__((used, noipa)) static void *take(size_t size) {
    used += (size + 15) & -16;
    return heap + sizeof heap - used;
}

__attribute__((naked)) void *je_malloc(size_t size) { __asm__("jmp 1f; .byte 6; 1: jmp take"); }
void je_free(void *block) { __asm__ volatile("" : : "r"(block)); }
#else
#include "counted.h"
#include <signal.h>

void *je_malloc(size_t size);

FRAME static void leak(void) { COUNT(je_malloc(24), 24); }

static void work(void) {
#ifdef SIGNAL_STACK
    REQUIRE(sigaltstack(NULL, &(stack_t){0}) == 0);
#endif
    for (int round = 0; round < 10; round++)
        leak();
}

SCENARIOS({"work", work, NULL})
#endif
