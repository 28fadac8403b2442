// For each line of input: works, leaks 4242 bytes from inside a callback of libc's, and says "done".
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void *volatile sink;

static inline __attribute__((always_inline)) void remember(size_t size) { sink = malloc(size); }

static int compare(const void *a, const void *b) {
    remember(4242);
    return *(const int *)a - *(const int *)b;
}

__attribute__((noipa)) static int sort_two(void) {
    int pair[] = {2, 1};
    qsort(pair, 2, sizeof *pair, compare);
    return pair[0];
}

__attribute__((noipa)) static int churn(int depth) {
    char *text = sink = strdup("some text");
    text = sink = realloc(text, 100 + depth);
    int sum = depth ? churn(depth - 1) : 0;
    if (depth % 5)
        free(text);
    return sum + 1;
}

int main(void) {
    write(1, "ready\n", 6);
    for (char c; read(0, &c, 1) == 1;) {
        sort_two();
        for (int i = 0; i < 200; i++)
            churn(i % 20);
        write(1, "done\n", 5);
    }
}
