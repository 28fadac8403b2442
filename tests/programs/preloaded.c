// What a program may do to a library that is preloaded into it.
#include "counted.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>

FRAME static struct block keep(size_t size) { return COUNT(malloc(size), size); }
FRAME static struct block churn(size_t size) { return COUNT(malloc(size), size); }

static void work(void) {
    for (long i = 0; i < (amount ? amount : 100); i++) {
        errno = 1234;
        release(churn(64));
        REQUIRE(errno == 1234);
    }
    keep(1000);
}

static void await_child(pid_t child) {
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

static void twice(void) {
    work();
    await_start();
    work();
}

static void forever(void) {
    do
        work(), say("worked");
    while (await_line());
}

// From now on the call kills this thread's process, and those of its children.
static void forbid(long call) {
    struct sock_filter code[] = {{BPF_LD | BPF_ABS, .k = offsetof(struct seccomp_data, nr)},
                                 {BPF_JMP | BPF_JEQ, .jt = 1, .k = call},
                                 {BPF_RET, .k = SECCOMP_RET_ALLOW},
                                 {BPF_RET, .k = 1u << 31}};
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){LENGTH(code), code}) == 0);
}

static void forbid_amount(void) { forbid(amount), amount = 0; }

static void *filtered_thread(void *gate) {
    forbid_amount();
    pthread_barrier_wait(gate);
    for (;;)
        pause();
}

static void forbid_in_thread(void) {
    static pthread_barrier_t gate;
    pthread_barrier_init(&gate, NULL, 2);
    REQUIRE(pthread_create(&(pthread_t){0}, NULL, filtered_thread, &gate) == 0);
    pthread_barrier_wait(&gate);
}

static long worker_forbids;
static int to_worker[2], from_worker[2];

static void start_worker(void) {
    REQUIRE(pipe(to_worker) == 0 && pipe(from_worker) == 0);
    if (fork())
        return;
    close(to_worker[1]);
    if (worker_forbids)
        forbid(worker_forbids);
    for (char order; read(to_worker[0], &order, 1) == 1;)
        work(), REQUIRE(write(from_worker[1], &order, 1) == 1);
    _exit(0);
}

static void start_filtered_worker(void) {
    worker_forbids = SYS_getpid;
    start_worker();
    close(from_worker[1]);
}

static void with_worker(void) {
    for (char order = 0; write(to_worker[1], &order, 1) == 1 && read(from_worker[0], &order, 1) == 1;) {
        work(), say("worked");
        if (!await_line())
            return;
    }
}

// Each child leaks one block of 4321 bytes.
static void fork_among_threads(long index) {
    for (int i = 0; i < 10; i++) {
        pid_t child = index == 0 ? fork() : -1;
        if (child == 0)
            _exit(!malloc(4321));
        work();
        if (child > 0)
            await_child(child);
    }
}

static void start_forking_crew(void) { start_crew(4, fork_among_threads); }

static void raw_fork(void) {
    work();
    pid_t child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (child == 0)
        _exit(!malloc(4321));
    await_child(child);
    work();
}

// The parent is gone before its child has made a call.
static void orphan(void) {
    pid_t parent = getpid();
    if (fork())
        _exit(0);
    while (getppid() == parent)
        usleep(1000);
    usleep(200000);
    work();
}

FRAME static struct block at_thread_exit(void) { return COUNT(malloc(77), 77); }
static void destroy(void *block) { free(block), at_thread_exit(); }

static void *short_life(void *key) {
    pthread_setspecific(*(pthread_key_t *)key, malloc(10));
    work();
    return NULL;
}

static void thread_exits(void) {
    pthread_key_t key;
    pthread_attr_t small;
    pthread_key_create(&key, destroy);
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN);
    for (int i = 0; i < 20; i++) {
        pthread_t thread;
        REQUIRE(pthread_create(&thread, &small, short_life, &key) == 0 && pthread_join(thread, NULL) == 0);
    }
}

// Both libraries get the same address, and are deleted as soon as they have been used.
static void plug_ins(void) {
    static const char *const names[][2] = {{"./first.so", "leak_first"}, {"./second.so", "leak_second"}};
    for (int i = 0; i < 2; i++) {
        void *library = dlopen(names[i][0], RTLD_NOW);
        REQUIRE(library);
        for (int j = 0; j < 10; j++)
            ((int (*)(int))dlsym(library, names[i][1]))(5000 + i);
        REQUIRE(dlclose(library) == 0 && unlink(names[i][0]) == 0);
    }
    work();
}

// Each of these looks for malloc in libc first.
static void deep_binding(void) {
    void *library = dlopen("./first.so", RTLD_NOW | RTLD_DEEPBIND), *libc = dlopen("libc.so.6", RTLD_NOW);
    REQUIRE(library && libc);
    ((int (*)(int))dlsym(library, "leak_first"))(5000);
    struct block block = churn(64);
    forget(block);
    ((void (*)(void *))dlsym(libc, "free"))(block.at);
}

static void checked_heap(void) { REQUIRE(malloc_usable_size(keep(100).at) == 100); }
static void second_libc(void) { REQUIRE(dlmopen(LM_ID_NEWLM, "libm.so.6", RTLD_NOW)), work(); }

static void in_vfork_child(void) {
    struct block block = churn(64);
    pid_t child = vfork();
    if (child == 0)
        _exit(!keep(1000).at);
    await_child(child);
    release(block);
}

static void close_everything(void) {
    for (int descriptor = 3; descriptor < 2048; descriptor++)
        close(descriptor);
    clearenv();
}

static void closes_and_clears(void) {
    work();
    close_everything();
    work();
    REQUIRE(open("/dev/null", O_RDONLY) == 3);
}

// Its own file takes the number of the log's descriptor.
static void reuses_1022(void) {
    work();
    REQUIRE(dup2(open("own", O_WRONLY | O_CREAT, 0600), 1022) == 1022);
    work();
}

static void crash(void) {
    work();
    print_counts();
    *(volatile int *)8 = 0;
}

// Writes over more and more of the memory that it shares with heaptrace, but not the segment for attach requests.
static void scribble(void) {
    static char maps[1 << 16];
    int file = open("/proc/self/maps", O_RDONLY);
    for (ssize_t at = 0, got; (got = read(file, maps + at, sizeof maps - 1 - at)) > 0;)
        at += got;
    uint64_t random = amount, segments = 0;
    for (char *line = strtok(maps, "\n"); line; line = strtok(NULL, "\n")) {
        uintptr_t start, end;
        if (!strstr(line, "/SYSV687473") || sscanf(line, "%tx-%tx", &start, &end) != 2)
            continue;
        segments++;
        for (size_t words = (end - start) / 4, round = 1; round < 4 * words; round *= 4) {
            for (size_t i = 0; i < round; i++)
                ((volatile uint32_t *)start)[next_random(&random) % words] = next_random(&random) << (i & 1);
            for (int i = 0; i < 100; i++)
                free(realloc(malloc(10), 100));
        }
    }
    REQUIRE(segments == 2);
}

// With no unwind table, this frame can only be guessed at, and its frame pointer leads to a page that is not there.
#ifdef __x86_64__
void with_frame_pointer(void (*job)(void), void *value);
__asm__("with_frame_pointer: push %rbp; mov %rsi, %rbp; call *%rdi; pop %rbp; ret");
#else
static void with_frame_pointer(void (*job)(void), void *value) { (void)value, job(); }
#endif

enum { STACK = 64 << 10 };
static char *edge;
static void beyond_the_edge(void) { with_frame_pointer(work, edge + 64); }

static void wild_frames(void) {
    static ucontext_t coroutine, back;
    edge = (char *)mmap(NULL, 2 * STACK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + STACK;
    REQUIRE(mprotect(edge - STACK, STACK, PROT_READ | PROT_WRITE) == 0 && getcontext(&coroutine) == 0);
    coroutine.uc_stack = (stack_t){.ss_sp = edge - STACK, .ss_size = STACK};
    coroutine.uc_link = &back;
    makecontext(&coroutine, beyond_the_edge, 0);
    REQUIRE(swapcontext(&back, &coroutine) == 0);
    for (uintptr_t above = 4096; above < 1 << 30; above *= 2)
        with_frame_pointer(work, (char *)__builtin_frame_address(0) + above);
}

// Blocks of this size stay in glibc's cache for the thread, which the interrupted call does not touch.
FRAME static struct block in_handler(void) { return COUNT(malloc(300), 300); }
static _Atomic int ticks;
static void tick(int signal) { (void)signal, release(in_handler()), ticks++; }
static void warm_caches(void) { free(malloc(300)), free(malloc(64)); }

static void timer(void) {
    signal(SIGALRM, tick);
    for (int last = 0; last < 300; last = ticks) {
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 50 + last}, NULL);
        while (ticks == last)
            release(churn(64));
    }
}

SCENARIOS({"work", work}, {"twice", twice}, {"forever", forever}, {"forks", run_crew, start_forking_crew},
          {"raw-fork", raw_fork}, {"orphan", orphan}, {"thread-exits", thread_exits}, {"plug-ins", plug_ins},
          {"closes-and-clears", closes_and_clears}, {"closed-before", work, close_everything},
          {"reuses-1022", reuses_1022}, {"crash", crash}, {"scribble", scribble}, {"wild-frames", wild_frames},
          {"timer", timer, warm_caches}, {"with-worker", with_worker, start_worker},
          {"deep-binding", deep_binding}, {"second-libc", second_libc}, {"vfork", in_vfork_child},
          {"checked-heap", checked_heap}, {"filtered", forever, forbid_amount},
          {"filtered-thread", forever, forbid_in_thread}, {"filtered-worker", with_worker, start_filtered_worker})
