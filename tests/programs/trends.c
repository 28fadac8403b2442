/* A leak, a cache, one spike and temporary blocks. Starts at a line of input, says "steady" once the
   trends can be told apart, and goes on until its input ends. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { CACHED = 40, SPIKE = 4 << 20, STEADY_SECONDS = 3 };

static void *volatile sink;
static void *volatile cache[CACHED];

__attribute__((noinline)) static void *xmalloc(size_t size) {
    void *block = malloc(size);
    if (!block)
        abort();
    return block;
}

__attribute__((noinline)) static void leak_request(void) { sink = xmalloc(100); }

__attribute__((noinline)) static void fill_cache(long tick) {
    cache[tick] = xmalloc(50000);
}

__attribute__((noinline)) static void use_scratch(void) {
    sink = xmalloc(64);
    free(sink);
}

__attribute__((noinline)) static void spike(void) {
    sink = xmalloc(SPIKE);
    free(sink);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(void) {
    char line[16];
    setvbuf(stdin, NULL, _IONBF, 0);
    setvbuf(stdout, NULL, _IONBF, 0);
    puts("ready");
    if (!fgets(line, sizeof line, stdin))
        return 1;
    double start = seconds(), filled = 0;
    int said = 0;
    struct pollfd input = {.events = POLLIN};
    for (long tick = 0; poll(&input, 1, 10) == 0; tick++) {
        leak_request();
        if (tick < CACHED)
            fill_cache(tick);
        for (int i = 0; i < 10; i++)
            use_scratch();
        if (tick == CACHED - 1) {
            spike();
            filled = seconds() - start;
        }
        if (!said && filled > 0 && seconds() - start > STEADY_SECONDS + 3 * filled) {
            puts("steady");
            said = 1;
        }
    }
    return 0;
}
