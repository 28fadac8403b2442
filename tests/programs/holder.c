// For each line, keeps so many more MiB, a little at a time, in blocks of the size that its argument gives.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

__attribute__((noipa)) static void hold(size_t size) {
    void *volatile block = malloc(size);
    memset(block, 1, size);
}

int main(int argc, char **argv) {
    size_t size = argc > 1 ? atol(argv[1]) : 1 << 16;
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    for (int mebibytes; scanf("%d", &mebibytes) == 1; puts("held"))
        for (; mebibytes > 0; mebibytes--, usleep(50000))
            for (size_t held = 0; held < 1 << 20; held += size)
                hold(size);
    return 0;
}
