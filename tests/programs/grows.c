/* Grows by 64 MiB in each of the ways that its arguments name, between two lines of input. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/wait.h>
#include <unistd.h>

#define SITE __attribute__((noipa)) static
enum { MIB = 1 << 20, STEPS = 64, USABLE = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

static char *old, *filled, *huge, *file, *vector;
static size_t capacity;
static int zeros, unmapped_file;
static void *volatile kept, *cache, *doomed[STEPS * 256];

static char *must(void *address) {
    if (address == MAP_FAILED || !address) exit(4);
    return address;
}

static void wait_after(const char *word) {
    char byte;
    // dprintf would still hold a buffer when a trace begins or ends at this word.
    char line[32];
    int length = snprintf(line, sizeof line, "%s\n", word);
    if (write(1, line, length) != length || read(0, &byte, 1) != 1) exit(0);
}

SITE void in_use(size_t step) { for (int n = 0; n < 256; n++) kept = memset(malloc(4096), 1, 4096); }
SITE void cached(size_t step) { for (int n = 0; n < 16; n++) *(void **)(kept = calloc(1, 1000)) = cache, cache = kept; }
SITE void lost(size_t step) { for (int n = 0; n < 4; n++) kept = calloc(1, 500), kept = NULL; }
SITE void first_touch(size_t step) { kept = memset(old + step * MIB, 1, MIB); }
SITE void only_reads(size_t step) { for (size_t at = 0; at < MIB; at += 4096) kept = (void *)(long)old[step * MIB + at]; }
SITE void huge_pages(size_t step) { kept = memset(huge + step * MIB, 1, MIB); }
SITE void in_kernel(size_t step) { if (read(zeros, old + step * MIB, MIB) != MIB) exit(4); }
SITE void mapped(size_t step) { kept = memset(must(mmap(0, MIB, USABLE, ANONYMOUS, -1, 0)), 1, MIB); }
SITE void unmapped(size_t step) { if (munmap(memset(must(mmap(0, MIB, USABLE, ANONYMOUS, -1, 0)), 1, MIB), MIB)) exit(4); }
SITE void copies(size_t step) { kept = memset(filled + step * MIB, 2, MIB); }
SITE void files(size_t step) { for (size_t at = 0; at < MIB; at += 4096) kept = (void *)(long)file[step * MIB + at]; }
SITE void dev_zero(size_t step) { kept = memset(must(mmap(0, MIB, USABLE, MAP_SHARED, zeros, 0)), 1, MIB); }
SITE void written(size_t step) { if (write(unmapped_file, old, MIB) != MIB) exit(4); }
SITE void populates(size_t step) { kept = must(mmap(0, MIB, USABLE, ANONYMOUS | MAP_POPULATE, -1, 0)); }
SITE void forks(size_t step) { for (int n = 0; n < 17; n++) if (fork()) wait(0); else lost(step), _exit(0); }
SITE void reserve(size_t step) { if (!step) kept = malloc(500 * MIB); }

SITE void shared(size_t step) {
    int memory = memfd_create("frame", 0);
    if (ftruncate(memory, MIB)) exit(4);
    memset(must(mmap(0, MIB, USABLE, MAP_SHARED, memory, 0)), 1, MIB);
    close(memory);
}

/* It keeps one of two segments. */
SITE void system_v(size_t step) {
    for (int n = 0; n < 2; n++) {
        int id = shmget(IPC_PRIVATE, MIB, 0600);
        kept = memset(must(shmat(id, 0, 0)), 1, MIB);
        if (shmctl(id, IPC_RMID, 0) || (n && shmdt(kept))) exit(4);
    }
}

SITE void lazy_free(size_t step) {
    if (madvise(memset(must(mmap(0, MIB, USABLE, ANONYMOUS, -1, 0)), 1, MIB), MIB, MADV_FREE)) exit(4);
}

/* At the end it frees all but one block in 64. */
SITE void held_free(size_t step) {
    for (int n = 0; n < 256; n++) doomed[step * 256 + n] = memset(malloc(4096), 1, 4096);
    for (int n = 0; step == STEPS - 1 && n < STEPS * 256; n++) if (n % 64 != 63) free(doomed[n]);
}

SITE void doubling(size_t step) {
    if ((step + 1) * MIB > capacity) vector = realloc(vector, capacity = capacity ? 2 * capacity : MIB);
    kept = memset(vector + step * MIB, 1, MIB);
}

SITE void *deep_thread(void *unused) {
    char frame[MIB];
    kept = memset(frame, 1, sizeof frame);
    for (;;) pause();
}

SITE void stacks(size_t step) {
    pthread_t thread;
    if (pthread_create(&thread, 0, deep_thread, 0)) exit(4);
}

#define WAY(name) {#name, name}
static const struct { const char *name; void (*grow)(size_t); } WAYS[] = {
    WAY(in_use), WAY(cached), WAY(lost), WAY(first_touch), WAY(only_reads), WAY(huge_pages), WAY(in_kernel), WAY(mapped),
    WAY(unmapped), WAY(copies), WAY(files), WAY(dev_zero), WAY(reserve), WAY(shared), WAY(system_v), WAY(lazy_free),
    WAY(held_free), WAY(doubling), WAY(stacks), WAY(written), WAY(populates), WAY(forks),
};

static char **words;

static int has(const char *word) {
    for (char **at = words; *at; at++) if (!strcmp(*at, word)) return 1;
    return 0;
}

static void grow(size_t steps) {
    for (size_t step = 0; step < steps; step++, usleep(25000))
        for (size_t way = 0; way < sizeof WAYS / sizeof *WAYS; way++) if (has(WAYS[way].name)) WAYS[way].grow(step);
}

/* With "workers", four children share the growth. They are forked before "ready", or with "late" after it. */
static void serve(void) {
    int start[2], finished[2];
    char bytes[4] = {0};
    if (pipe(start) || pipe(finished)) exit(4);
    if (has("late")) wait_after("ready");
    for (int worker = 0; worker < 4; worker++) {
        if (fork()) continue;
        close(start[1]);
        if (read(start[0], bytes, 1) != 1) _exit(0);
        grow(STEPS / 4);
        if (write(finished[1], bytes, 1) != 1) _exit(4);
        for (char byte; read(0, &byte, 1) == 1;) {}
        _exit(0);
    }
    if (!has("late")) wait_after("ready");
    if (write(start[1], bytes, 4) != 4) exit(4);
    for (int worker = 0; worker < 4; worker++) if (read(finished[0], bytes, 1) != 1) exit(4);
}

int main(int count, char **arguments) {
    words = arguments + 1;
    zeros = open("/dev/zero", O_RDWR);
    unmapped_file = memfd_create("written", 0);
    free(kept = malloc(1));
    old = must(mmap(0, STEPS * MIB, USABLE, ANONYMOUS, -1, 0));
    huge = must(mmap(0, (STEPS + 2) * MIB, USABLE, ANONYMOUS, -1, 0));
    huge += -(size_t)huge % (2 * MIB);
    madvise(huge, STEPS * MIB, MADV_HUGEPAGE);
    if (has("copies") || has("large")) filled = memset(must(malloc(STEPS * MIB)), 1, STEPS * MIB);
    if (has("files")) {
        int data = open("/var/tmp", O_TMPFILE | O_RDWR, 0600);
        if (write(data, old, STEPS * MIB) != STEPS * MIB) exit(4);
        file = must(mmap(0, STEPS * MIB, PROT_READ, MAP_PRIVATE, data, 0));
        if (has("locked") && mlock2(file, STEPS * MIB, MLOCK_ONFAULT)) exit(4);
    }
    if (has("lock_all") && mlockall(MCL_FUTURE)) exit(4);
    if (has("workers")) serve();
    else {
        wait_after("ready");
        if (has("orphan") && fork()) for (;;) pause();
        if (has("orphan") && fork()) _exit(0);
        grow(STEPS);
    }
    wait_after("done");
    if (has("lock_all")) malloc_trim(0), wait_after("trimmed");
    return 7;
}
