// A large heap for benchmarks: big_heap ordered|shuffled COUNT, or big_heap noise MIB.
// Prints "ready", then waits for the end of its input. With a third argument it wakes each millisecond
// instead, and answers each line with the longest time, in microseconds, for which it could not since the last.
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// Takes 64 bytes of the heap.
struct record {
    struct record *left, *right;
    uint64_t id, hash, state;
    char name[16];
};

void *volatile root;

static uint64_t next_random(void) {
    static uint64_t state;
    uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

// Half of the records form a tree, and the others are lost in lists of ten.
static void records(size_t count, int shuffled) {
    struct record **all = malloc(count * sizeof *all);
    for (size_t i = 0; i < count; i++) {
        all[i] = malloc(sizeof **all);
        *all[i] = (struct record){.id = i, .hash = next_random(), .state = i % 5};
        snprintf(all[i]->name, sizeof all[i]->name, "user-%u", (unsigned)(i % 100000));
    }
    for (size_t i = 1; shuffled && i < count; i++) {
        size_t other = next_random() % (i + 1);
        struct record *swapped = all[i];
        all[i] = all[other];
        all[other] = swapped;
    }
    for (size_t i = 1; i < count / 2; i++) *(i % 2 ? &all[(i - 1) / 2]->left : &all[(i - 1) / 2]->right) = all[i];
    for (size_t i = count / 2; i < count; i++) all[i]->left = i % 10 ? all[i - 1] : NULL;
    root = all[0];
    explicit_bzero(all, count * sizeof *all);
    free(all);
}

static long long microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

static int report_pauses(void) {
    long long last = microseconds(), longest = 0;
    for (;;) {
        int asked = poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 1) > 0;
        long long now = microseconds();
        if (now - last > longest) longest = now - last;
        last = now;
        if (!asked) continue;
        char line[32];
        if (read(0, line, sizeof line) <= 0) return 0;
        if (write(1, line, sprintf(line, "%lld\n", longest)) < 0) return 1;
        longest = 0;
    }
}

int main(int count, char **arguments) {
    if (count < 3) return 2;
    size_t size = strtoul(arguments[2], NULL, 10);
    if (strcmp(arguments[1], "noise")) {
        records(size, !strcmp(arguments[1], "shuffled"));
    } else {
        uint64_t *words = root = malloc(size << 20);
        for (size_t i = 0; i < size << 17; i++) words[i] = next_random();
    }
    char byte;
    return write(1, "ready\n", 6) != 6 || (count > 3 ? report_pauses() : read(0, &byte, 1) < 0);
}
