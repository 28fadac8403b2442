// Shapes its heap as each line of stdin says, and answers each with a line. It uses no stdio
// stream, so between commands the heap is quiet.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <gnu/libc-version.h>
#endif

#ifndef PR_SET_THP_DISABLE
#define PR_SET_THP_DISABLE 41
#endif

#define MOST_BLOCKS (4 << 20)
#define WORD sizeof(size_t)

static void *volatile *blocks;
static size_t count;
static sem_t done;
static volatile int churning, polite, interruptions;

static void say(const char *format, ...) {
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(line, sizeof line - 1, format, arguments);
    va_end(arguments);
    line[length++] = '\n';
    if (write(1, line, length) != length) _exit(3);
}

static unsigned next(unsigned *seed) {
    *seed = *seed * 1664525 + 1013904223;
    return *seed >> 8;
}

static void *keep(void *block) {
    if (!block || count == MOST_BLOCKS) abort();
    return blocks[count++] = block;
}

static void release(size_t index) {
    free(blocks[index]);
    blocks[index] = NULL;
}

static void *map(void *at, size_t size, int flags) {
    void *mapped = mmap(at, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    if (mapped == MAP_FAILED) abort();
    return mapped;
}

static void info(void) {
#ifdef __GLIBC__
#if __GLIBC_PREREQ(2, 33)
    struct mallinfo2 m = mallinfo2();
#define FIELD(name) (unsigned long long)m.name
#else
    struct mallinfo m = mallinfo();
#define FIELD(name) (unsigned long long)(unsigned)m.name
#endif
    say("{\"arena\":%llu,\"ordblks\":%llu,\"smblks\":%llu,\"hblks\":%llu,\"hblkhd\":%llu,\"usmblks\":%llu,"
        "\"fsmblks\":%llu,\"uordblks\":%llu,\"fordblks\":%llu,\"keepcost\":%llu,\"bits\":%d,\"minor\":%d}",
        FIELD(arena), FIELD(ordblks), FIELD(smblks), FIELD(hblks), FIELD(hblkhd), FIELD(usmblks), FIELD(fsmblks),
        FIELD(uordblks), FIELD(fordblks), FIELD(keepcost), (int)(8 * sizeof m.arena), atoi(gnu_get_libc_version() + 2));
#endif
}

static void held(void) {
    size_t live = 0, bytes = 0;
    for (size_t i = 0; i < count; i++) live += blocks[i] != NULL, bytes += malloc_usable_size(blocks[i]);
    say("[%zu,%zu]", live, bytes);
}

// Leaves chunks of every kind in the bins.
static void mix(size_t blocks_to_make, unsigned seed) {
    size_t first = count;
    for (size_t i = 0; i < blocks_to_make; i++) keep(malloc(next(&seed) % (32u << next(&seed) % 11)));
    for (size_t i = first; i < count; i++) {
        if (next(&seed) % 2) release(i);
        // A large request sorts the unsorted bin and empties the fast bins.
        if (i == first + blocks_to_make / 2) keep(malloc(100000));
    }
}

static __thread volatile unsigned signals_seen;

static void on_signal(int number) {
    signals_seen += number != 0;
}

// Frees a block and allocates its size again, so that the bytes in use are never above where they
// began, nor more than 8 KiB below. Aborts if a block changes or a signal is lost.
static void churn(unsigned seed, void (*ready)(void)) {
    enum { SLOTS = 64 };
    unsigned *slots[SLOTS], sent = 0;
    for (unsigned i = 0; i < SLOTS; i++) *(slots[i] = malloc((2 + i % 7) * 1024 - WORD)) = i;
    ready();
    // Leaves the processor to the reader, and to the threads that it caught inside malloc.
    if (polite && nice(10) < 0) abort();
    for (unsigned turn = 1; churning; turn++) {
        unsigned i = next(&seed) % SLOTS;
        if (*slots[i] != i) abort();
        free(slots[i]);
        *(slots[i] = malloc((2 + i % 7) * 1024 - WORD)) = i;
        if (turn % 256 == 0 && (raise(SIGUSR1) || signals_seen != ++sent)) abort();
        if (turn % 256 == 0 && polite) sched_yield();
    }
}

static void wait_for_go(void) {
    sem_post(&done);
    while (!churning) usleep(20000);
}

static void *churn_thread(void *seed) {
    churn((uintptr_t)seed, wait_for_go);
    sem_post(&done);
    // An exit would free its tcache while the test is comparing figures.
    for (;;) pause();
}

static void stop_churning(int number) {
    churning = !number;
}

static void wait_for_line(void) {
    char c;
    say("ok");
    while (read(0, &c, 1) == 1 && c != '\n') {}
    churning = 1;
    say("ok");
}

static void *spin_thread(void *unused) {
    sem_post(&done);
    while (!unused) __asm__ volatile("");
    return NULL;
}

static void *epoll_thread(void *unused) {
    struct epoll_event event;
    int poller = epoll_create1(0);
    sem_post(&done);
    while (epoll_wait(poller, &event, 1, -1) < 0 && errno == EINTR) interruptions++;
    return unused;
}

static void start(void *(*function)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, function, argument)) abort();
    sem_wait(&done);
}

// Breaks a list as a use after free would, and tells the chunk's address.
static void corrupt(const char *how) {
    size_t size = strstr(how, "bin") ? 2000 : 24, *volatile freed[20];
    int many = strstr(how, "tcache") ? 3 : 20;
    for (int i = 0; i < many; i++) freed[i] = malloc(size), keep(malloc(size));
    for (int i = 0; i < many; i++) free(freed[i]);
    volatile size_t *victim = freed[many - 2], *later = freed[many - 1];
    if (strstr(how, "wild")) {
        victim[0] = 0x7e570000 - (WORD == 4 ? 8 : 0);
    } else if (strstr(how, "size")) {
        victim[-1] = (size_t)-15;
    } else {
        // The later chunk links to the victim, masked or not: make it link to itself.
        size_t bias = strstr(how, "tcache") ? 0 : 2 * WORD;
        later[0] ^= ((size_t)victim - bias) ^ ((size_t)later - bias);
        victim = later;
    }
    say("%#zx", (size_t)victim - 2 * WORD);
}

static void obey(const char *line);

static void *obey_thread(void *line) {
    obey(line);
    sem_post(&done);
    for (;;) pause();
}

static void *end_thread(void *unused) {
    // glibc gives back all but the top 16 KiB as the thread ends.
    volatile char used[20000];
    for (size_t i = 0; i < sizeof used; i++) used[i] = 1;
    sem_post(&done);
    return unused;
}

static void *serve(void *unused) {
    for (;;) {
        char line[128], *end = line;
        do {
            if (read(0, end, 1) != 1) _exit(0);
        } while (*end++ != '\n' && end < line + sizeof line - 1);
        *end = 0;
        obey(line);
    }
    return unused;
}

static void obey(const char *line) {
    char verb[32] = "";
    long a = 0, b = 0;
    sscanf(line, "%31s %ld %ld", verb, &a, &b);
#define IS(name) (strcmp(verb, name) == 0)
    if (IS("info")) return info();
    if (IS("held")) return held();
    if (IS("thread")) return start(obey_thread, (char *)line + 7);
    if (IS("corrupt")) return corrupt(line);
    if (IS("interruptions")) return say("%d", interruptions);
    if (IS("mix")) {
        mix(a, b);
    } else if (IS("allocate")) {
        while (a--) keep(malloc(b));
    } else if (IS("fill")) {
        while (a--) memset(keep(malloc(b)), 1, b);
    } else if (IS("align")) {
        keep(memalign(a, b));
    } else if (IS("free")) {
        // Every a-th of the last b blocks.
        for (size_t i = count - b; i < count; i += a) release(i);
    } else if (IS("shuffle")) {
        // The even and the odd places each among themselves.
        unsigned seed = 1;
        for (size_t i = a - 1; i >= 2; i--) {
            size_t from = count - a + i, to = from - 2 * (next(&seed) % (i / 2 + 1));
            void *moved = blocks[from];
            blocks[from] = blocks[to], blocks[to] = moved;
        }
    } else if (IS("map")) {
        memset(map(NULL, a, 0), 1, a);
    } else if (IS("copy-on-write")) {
        memset(mmap(NULL, a, PROT_READ | PROT_WRITE, MAP_PRIVATE, open("/dev/zero", O_RDONLY), 0), 1, a);
    } else if (IS("unjoined")) {
        while (a--) start(end_thread, NULL);
    } else if (IS("exec")) {
        say("ok");
        execl("/proc/self/exe", "again", NULL);
    } else if (IS("block-brk")) {
        map((void *)(((uintptr_t)sbrk(0) + 65535) & ~(uintptr_t)65535), 65536, MAP_FIXED);
    } else if (IS("sbrk")) {
        memset(sbrk(a), 1, a);
#ifdef __GLIBC__
    } else if (IS("mallopt")) {
        if (!mallopt(a, b)) abort();
    } else if (IS("trim")) {
        malloc_trim(0);
#endif
    } else if (IS("spin")) {
        start(spin_thread, NULL);
    } else if (IS("epoll")) {
        start(epoll_thread, NULL);
    } else if (IS("churn")) {
        // In a threads, or in this one. The next line starts it, and SIGUSR2 ends it.
        polite = b;
        for (long i = 0; i < a; i++) start(churn_thread, (void *)i);
        a ? wait_for_line() : churn(1, wait_for_line);
        while (a) a -= sem_wait(&done) == 0;
    } else if (IS("hand-over")) {
        pthread_t thread;
        pthread_create(&thread, NULL, serve, NULL);
        say("ok");
        pthread_exit(NULL);
    } else {
        abort();
    }
    say("ok");
}

int main(void) {
#ifdef SAME_GLIBC
    // It must run on the glibc that it was built for.
    if (atoi(gnu_get_libc_version() + 2) != __GLIBC_MINOR__) abort();
#endif
    blocks = map(NULL, MOST_BLOCKS * WORD, MAP_NORESERVE);
    // Lets the same user trace it where Yama would not.
    prctl(0x59616d61, -1L, 0, 0, 0);
    // Huge pages would make untouched memory resident.
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    sem_init(&done, 0, 0);
    signal(SIGUSR1, on_signal);
    signal(SIGUSR2, stop_churning);
    say("ready");
    serve(NULL);
}
