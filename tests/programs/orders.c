// Allocates and frees to order. It obeys one command a line, and answers each with "done":
//   keep N   allocate N blocks of 100 bytes, and keep them
//   drop N   free the N blocks that were kept last
//   grow N   resize the N blocks that were kept last to 5000 bytes
//   churn N  allocate and free N blocks of 64 bytes
// It makes no other call of the allocator.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *kept[1 << 16];
static long count;

__attribute__((noipa)) static void keep(void) { kept[count++] = malloc(100); }

__attribute__((noipa)) static void churn(void) {
    void *volatile block = malloc(64);
    free(block);
}

int main(void) {
    static char input[256], output[256];
    setvbuf(stdin, input, _IOLBF, sizeof input);
    setvbuf(stdout, output, _IOLBF, sizeof output);
    puts("ready");
    char verb[16];
    long amount;
    while (scanf("%15s %ld", verb, &amount) == 2) {
        for (long i = 1; i <= amount; i++) {
            if (!strcmp(verb, "keep"))
                keep();
            else if (!strcmp(verb, "drop"))
                free(kept[--count]);
            else if (!strcmp(verb, "grow"))
                kept[count - i] = realloc(kept[count - i], 5000);
            else
                churn();
        }
        puts("done");
    }
    return 0;
}
