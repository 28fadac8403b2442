// A library whose one function leaks, through a wrapper. -DLEAK names it, and -DPADDING sizes its frame.
#include <stdlib.h>

#ifndef PADDING
#define PADDING 200
#endif

__attribute__((noipa)) static void *xmalloc(size_t size) {
    void *block = malloc(size);
    if (!block)
        abort();
    return block;
}

// Returns the line of its call.
int LEAK(int size) {
    char padding[PADDING];
    int line = (xmalloc(size), __LINE__);
    __asm__ volatile("" ::"r"(padding) : "memory");
    return line;
}
