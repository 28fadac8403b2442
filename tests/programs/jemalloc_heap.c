/* Obeys a word on each line of input, and answers with jemalloc's own figures. PREFIX is that of the build. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define JOIN(prefix, name) prefix##name
#define NAMED(prefix, name) JOIN(prefix, name)
#define JE(name) NAMED(PREFIX, name)

void *JE(malloc)(size_t);
void JE(free)(void *);
size_t JE(malloc_usable_size)(void *);
int JE(mallctl)(const char *, void *, size_t *, void *, size_t);

enum { LARGE = 600, BLOCKS = LARGE + 20000 };
static void *blocks[BLOCKS];

/* A build with no statistics gives zero. */
static size_t figure(const char *name, size_t size) {
    size_t value = 0;
    JE(mallctl)(name, &value, &size, NULL, 0);
    return value;
}

int main(void) {
    JE(free)(JE(malloc)(1));
    puts("ready");
    for (char word[16]; !fflush(stdout) && scanf("%15s", word) == 1;) {
        size_t usable = 0;
        for (size_t n = 0; n < BLOCKS; n++) {
            /* Few of the large sizes are those of a class. */
            size_t size = n < LARGE ? 66000 + n * 50 : 16 + n % 300;
            if (!strcmp(word, "fill")) blocks[n] = memset(JE(malloc)(size), 1, size);
            if (!strcmp(word, "free") && n < LARGE) JE(free)(blocks[n]), blocks[n] = NULL;
            usable += blocks[n] ? JE(malloc_usable_size)(blocks[n]) : 0;
        }
        /* Any other word is the name of a control, after "arena.4096.". */
        char control[32];
        snprintf(control, sizeof control, "arena.4096.%s", word);
        JE(mallctl)(control, NULL, NULL, NULL, 0);
        uint64_t epoch = 1;
        JE(mallctl)("epoch", NULL, NULL, &epoch, sizeof epoch);
        printf("{\"usable\": %zu, \"allocated\": %zu, \"background_thread\": %zu}\n", usable,
               figure("stats.allocated", sizeof(size_t)), figure("background_thread", sizeof(bool)));
    }
}
