/* For each line of input, touches fresh pages for a while, and prints the nanoseconds that one took. */
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>

enum { PAGE = 4096, PAGES = 4096, ROUNDS = 12 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(void) {
    volatile char *pages = mmap(0, PAGE * PAGES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise((void *)pages, PAGE * PAGES, MADV_NOHUGEPAGE);
    dprintf(1, "ready\n");
    while (getchar() != EOF) {
        double start = now();
        for (int round = 0; round < ROUNDS; round++) {
            for (int page = 0; page < PAGES; page++) pages[page * PAGE] = 1;
            madvise((void *)pages, PAGE * PAGES, MADV_DONTNEED);
        }
        dprintf(1, "%f\n", (now() - start) / (ROUNDS * PAGES));
    }
}
