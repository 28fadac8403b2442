// Makes a known sequence of calls. Usage: known_calls [twice | threads | family]
//
// With no argument it prints, for each call, the record that a log must have for it, up to the statm.
// It keeps its own totals, from the sizes that it asked for and from malloc_usable_size.
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

static size_t requested, usable;
static volatile size_t huge = SIZE_MAX / 4;
static void *volatile nothing;

static void *got(const char *name, size_t size, void *block, const char *after) {
    requested += block ? size : 0;
    usable += malloc_usable_size(block);
    printf("+ %s %zu %p [%zu:%zu]%s\n", name, size, block, requested, usable, after);
    return block;
}

KEPT static void release(void *block, size_t size) {
    requested -= size;
    usable -= malloc_usable_size(block);
    printf("+ free -%zu %p [%zu:%zu]\n", size, block, requested, usable);
    free(block);
}

KEPT static void *resize(void *old, size_t old_size, size_t size) {
    size_t before = requested, old_usable = malloc_usable_size(old);
    char shown[32];
    snprintf(shown, sizeof shown, "%p", old);
    void *block = realloc(old, size);
    if (block || size == 0) {
        requested += size - old_size;
        usable += malloc_usable_size(block) - old_usable;
    }
    printf("+ realloc %zd %s %p (%zu %zu) [%zu:%zu]\n", (ssize_t)(requested - before), shown, block, old_size,
           size, requested, usable);
    return block;
}

KEPT static void leak(void) { got("malloc", 777, malloc(777), ""); }

KEPT static void sequence(void) {
    void *small = got("malloc", 10, malloc(10), ""), *aligned;
    void *zeroed = got("calloc", 120, calloc(5, 24), " (5 24)");
    release(got("malloc", 0, malloc(0), ""), 0);
    release(got("malloc", 1 << 20, malloc(1 << 20), ""), 1 << 20);
    got("malloc", huge, malloc(huge), "");
    free(nothing);
    small = resize(small, 10, 3000);
    small = resize(small, 3000, 40);
    resize(small, 40, huge);
    resize(resize(nothing, 0, 50), 50, 0);
    release(got("memalign", 200, memalign(64, 200), ""), 200);
    got("memalign", 256, aligned_alloc(128, 256), "");
    if (posix_memalign(&aligned, 256, 300) == 0)
        got("posix_memalign", 300, aligned, "");
    release(got("valloc", 5000, valloc(5000), ""), 5000);
    release(zeroed, 120);
    for (int i = 0; i < 3; i++)
        leak();
}

KEPT static void *make(void) { return malloc(24); }
KEPT static void free_once(void *block) { free(block); }
KEPT static void free_again(void *block) { free(block); }

KEPT static void *shuffle(void *unused) {
    void *blocks[8] = {0};
    for (unsigned i = 0; i < 5000; i++) {
        blocks[i % 8] = realloc(blocks[i % 8], 1100 + i * 7919 % 4000);
        free_once(malloc(1100 + i % 2000));
    }
    // It stays in the thread's cache, which glibc frees as the thread exits.
    free_once(make());
    return unused;
}

int main(int argc, char **argv) {
    static char output[1 << 14];
    setvbuf(stdout, output, _IOFBF, sizeof output);
    if (argc == 1) {
        sequence();
    } else if (!strcmp(argv[1], "twice")) {
        free_once(make());
        void *block = make();
        free_once(block);
        free_again(block);
    } else if (!strcmp(argv[1], "threads")) {
        pthread_t threads[4];
        mallopt(M_ARENA_MAX, 1);
        for (int i = 0; i < 4; i++)
            pthread_create(&threads[i], NULL, shuffle, NULL);
        for (int i = 0; i < 4; i++)
            pthread_join(threads[i], NULL);
    } else {
        void *inherited = make();
        if (fork() == 0) {
            free_once(inherited);
            make();
            execl(argv[0], argv[0], NULL);
        }
        wait(NULL);
        make();
    }
    return argc == 1 ? 0 : 3;
}
