// Allocates a few blocks, each of a size of its own, and exits. With -DLIBRARY it is the library that the
// program calls. A comment with a size marks the line of each call.
#include <stdlib.h>

#ifdef LIBRARY
void *volatile kept_by_library;

__attribute__((noipa)) static void hidden_in_library(void) { kept_by_library = malloc(3003); } // 3003

void enter_library(void) { hidden_in_library(); }
#else
void enter_library(void);

struct shared_by_dwz { long a, b, c, d, e, f, g, h, i, j, k; } shared_by_dwz;
void *volatile kept;

static inline __attribute__((always_inline)) void inlined(void) { kept = malloc(1001); } // 1001

__attribute__((noipa)) static void two_calls(void) {
    inlined();
    kept = malloc(2002); // 2002
}

__attribute__((noipa)) static void neighbour(void) { kept = malloc(404); } // 404

int main(void) {
    two_calls();
    neighbour();
    enter_library();
    return 0;
}
#endif
