// The benchmarks' malloc/free loop, 20 frames deep. Usage: loop THREADS
//
// It obeys one command a line, and answers each with "done OPERATIONS NANOSECONDS":
//   warm MS      like "run", with smaller blocks that tell its calls apart
//   run MS       allocate and free for that long, then leak one block and one mapping per thread
//   hold BLOCKS  allocate that many blocks in each thread, and keep them
//   syscall MS   make the cheapest system call for that long
// Both figures are sums over the threads.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK = 64, LEAKED_MAPPING = 1 << 20, BATCH = 256 };

struct worker {
    pthread_t thread;
    long long operations, nanoseconds;
};

static char verb[16];
static long long amount;

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static inline void *used(void *block) {
    __asm__ volatile("" : "+r"(block) : : "memory");
    return block;
}

__attribute__((noipa)) static void churn(struct worker *worker) {
    long long start = now(), end = start + amount * 1000000, operations = 0;
    if (!strcmp(verb, "hold")) {
        for (; operations < amount; operations++)
            used(malloc(16));
    } else if (!strcmp(verb, "syscall")) {
        for (; now() < end; operations += BATCH)
            for (int i = 0; i < BATCH; i++)
                getppid();
    } else {
        size_t size = strcmp(verb, "warm") ? BLOCK : BLOCK - 1;
        for (; now() < end; operations += BATCH)
            for (int i = 0; i < BATCH; i++)
                free(used(malloc(size)));
        used(malloc(size));
        used(mmap(NULL, LEAKED_MAPPING, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        operations++;
    }
    worker->nanoseconds = now() - start;
    worker->operations = operations;
}

// Distinct functions, so that each frame has its own return address and unwind rule.
#define LEVEL(name, callee) \
    __attribute__((noipa)) static void *name(void *worker) { callee(worker); return used(worker); }
LEVEL(level19, churn) LEVEL(level18, level19) LEVEL(level17, level18) LEVEL(level16, level17)
LEVEL(level15, level16) LEVEL(level14, level15) LEVEL(level13, level14) LEVEL(level12, level13)
LEVEL(level11, level12) LEVEL(level10, level11) LEVEL(level9, level10) LEVEL(level8, level9)
LEVEL(level7, level8) LEVEL(level6, level7) LEVEL(level5, level6) LEVEL(level4, level5)
LEVEL(level3, level4) LEVEL(level2, level3) LEVEL(level1, level2)

// Gives each thread a CPU of its own. Besides steadying the times, this keeps two runs of a peer's
// BPF program from sharing one per-CPU stack, which the peers do not guard against.
static void start(struct worker *worker, int index) {
    cpu_set_t allowed, one;
    pthread_attr_t attributes;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&one);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && index-- == 0)
            CPU_SET(cpu, &one);
    pthread_attr_init(&attributes);
    if (pthread_attr_setaffinity_np(&attributes, sizeof one, &one) ||
        pthread_create(&worker->thread, &attributes, level1, worker)) {
        fputs("cannot start a thread on a CPU of its own\n", stderr);
        exit(1);
    }
    pthread_attr_destroy(&attributes);
}

int main(int argc, char **argv) {
    int threads = argc > 1 ? atoi(argv[1]) : 1;
    struct worker *workers = calloc(threads, sizeof *workers);
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (scanf("%15s %lld", verb, &amount) == 2) {
        long long operations = 0, nanoseconds = 0;
        for (int i = 0; i < threads; i++)
            start(&workers[i], i);
        for (int i = 0; i < threads; i++) {
            pthread_join(workers[i].thread, NULL);
            operations += workers[i].operations;
            nanoseconds += workers[i].nanoseconds;
        }
        printf("done %lld %lld\n", operations, nanoseconds);
    }
    return 0;
}
