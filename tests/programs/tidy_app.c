// Stands for `./app` in the manual: it allocates, frees all of it and exits.
#include <stdlib.h>

static void *volatile block;

int main(void) {
    for (int round = 1; round <= 100; round++) {
        block = malloc(round * 100);
        free(block);
    }
    return 0;
}
