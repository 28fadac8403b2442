// A library that allocates before any preloaded one is constructed, and after it is destroyed.
#include <stdlib.h>

__attribute__((constructor)) static void early(void) { __asm__ volatile("" ::"r"(malloc(1111))); }
__attribute__((destructor)) static void late(void) { __asm__ volatile("" ::"r"(malloc(2222))); }
