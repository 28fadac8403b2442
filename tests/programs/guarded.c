// Holds blocks through pointers that lie behind a guard page, as the stacks of coroutines do.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void **stacks[20];

int main(void) {
    size_t page = getpagesize();
    for (int i = 0; i < 20; i++) {
        stacks[i] = memset(aligned_alloc(page, 16 * page), 0, 16 * page);
        stacks[i][8 * page / sizeof(void *)] = calloc(1, 100);
        if (mprotect(stacks[i], page, PROT_NONE)) return 2;
    }
    char byte;
    _exit(write(1, "ready\n", 6) != 6 || read(0, &byte, 1) < 0);
}
