/* Holds 60 MiB for a moment, and exits with one block of 100 bytes. */
#include <stdlib.h>

enum { BLOCKS = 60 };

static void *volatile kept, *volatile blocks[BLOCKS];

static void remember(void) { kept = malloc(100); }

static void build_index(void) {
    for (int i = 0; i < BLOCKS; i++)
        blocks[i] = malloc(1 << 20);
}

int main(void) {
    remember();
    build_index();
    for (int i = 0; i < BLOCKS; i++)
        free(blocks[i]);
    return 0;
}
