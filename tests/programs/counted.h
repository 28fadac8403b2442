// Lets a program keep its own counts, as the witness for heaptrace's. Nothing here allocates.
//
// A program says "ready", waits for a line, works, prints its counts, and waits for the end of its input.
// A site is a function that calls an allocator in one place, inside COUNT.
#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FRAME __attribute__((noipa))
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define REQUIRE(condition) ((condition) ? (void)0 : (say("line %d: not %s", __LINE__, #condition), _exit(70)))

// After a call, keeps it from becoming a jump.
#define NO_TAIL_CALL() __asm__ volatile("")

struct __attribute__((aligned(64))) site {
    const char *name;
    _Atomic uint64_t count, bytes, live_count, live_bytes, min, max;
};

struct block {
    void *at;
    size_t size;
    struct site *site; // Null for a block from before the trace.
};

extern struct site __start_sites[], __stop_sites[];
static _Atomic unsigned failed_allocs, earlier_frees;

#define COUNT(allocation, size)                                                                    \
    ({                                                                                             \
        static struct site here __attribute__((section("sites"))) = {__func__, .min = UINT64_MAX}; \
        count_at(&here, (allocation), (size));                                                     \
    })

__attribute__((format(printf, 1, 2))) static inline void say(const char *format, ...) {
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(line, sizeof line - 1, format, arguments);
    va_end(arguments);
    line[length++] = '\n';
    if (write(1, line, length) != length)
        _exit(71);
}

// False at the end of the input.
static inline int await_line(void) {
    for (char c; read(0, &c, 1) == 1;)
        if (c == '\n')
            return 1;
    return 0;
}

static inline void await_start(void) {
    say("ready");
    if (!await_line())
        _exit(0);
}

static inline struct block count_at(struct site *site, void *at, size_t size) {
    if (!at) {
        failed_allocs++;
        return (struct block){0};
    }
    site->count++;
    site->live_count++;
    site->bytes += size;
    site->live_bytes += size;
    for (uint64_t min = site->min; size < min && !atomic_compare_exchange_weak(&site->min, &min, size);) {}
    for (uint64_t max = site->max; size > max && !atomic_compare_exchange_weak(&site->max, &max, size);) {}
    return (struct block){at, size, site};
}

// Stops counting a block as live, as after a `realloc` of it.
static inline void forget(struct block block) {
    if (block.site) {
        block.site->live_count--;
        block.site->live_bytes -= block.size;
    } else if (block.at) {
        earlier_frees++;
    }
}

static inline void release(struct block block) {
    forget(block);
    free(block.at);
}

static inline void print_counts(void) {
    for (struct site *site = __start_sites; site < __stop_sites; site++)
        if (site->count)
            say("site %s %ju %ju %ju %ju %ju %ju", site->name, (uintmax_t)site->count, (uintmax_t)site->bytes,
                (uintmax_t)site->live_count, (uintmax_t)site->live_bytes, (uintmax_t)site->min,
                (uintmax_t)site->max);
    say("done %u %u", failed_allocs, earlier_frees);
}

static inline uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 33;
}

// The threads start before the trace and never end, because libc allocates and frees for both.
static pthread_barrier_t crew_gate;
static void (*crew_job)(long);

__attribute__((noreturn)) static inline void *crew_member(void *index) {
    pthread_barrier_wait(&crew_gate);
    crew_job((long)index);
    pthread_barrier_wait(&crew_gate);
    for (;;)
        pause();
}

static inline void start_crew(long threads, void (*job)(long)) {
    crew_job = job;
    pthread_barrier_init(&crew_gate, NULL, threads + 1);
    for (long index = 0; index < threads; index++)
        REQUIRE(pthread_create(&(pthread_t){0}, NULL, crew_member, (void *)index) == 0);
}

static inline void run_crew(void) {
    pthread_barrier_wait(&crew_gate);
    pthread_barrier_wait(&crew_gate);
}

// The first argument of a program names its scenario; the second is `amount`.
struct scenario {
    const char *name;
    void (*work)(void);
    void (*prepare)(void);
};

static long amount;

FRAME __attribute__((unused)) static int play(const struct scenario *scenarios, size_t count, char **argv) {
    for (const struct scenario *scenario = scenarios; argv[1] && scenario < scenarios + count; scenario++) {
        if (strcmp(scenario->name, argv[1]))
            continue;
        amount = argv[2] ? atol(argv[2]) : 0;
        if (scenario->prepare)
            scenario->prepare();
        await_start();
        scenario->work();
        print_counts();
        while (await_line()) {}
        return 0;
    }
    say("no such scenario");
    return 2;
}

#define SCENARIOS(...)                                       \
    int main(int argc, char **argv) {                        \
        (void)argc;                                          \
        static const struct scenario list[] = {__VA_ARGS__}; \
        _exit(play(list, LENGTH(list), argv));               \
    }
