// Allocates as early and as late as a program can, and prints its counts as it exits.
#include "counted.h"

__attribute__((constructor(101))) FRAME static void before_main(void) { COUNT(malloc(111), 111); }
FRAME static void in_main(void) { release(COUNT(malloc(222), 222)); }

__attribute__((destructor(101))) FRAME static void after_main(void) {
    COUNT(malloc(333), 333);
    print_counts();
}

int main(void) { in_main(); }
