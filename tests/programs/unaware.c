// unaware asleep|busy|forking|streaming|alone|dispatch [filtered]: exits with a message if any of its calls shows a stop.
//
// It says "ready", starts its threads at the first line, and answers every line with "fine". `filtered` has a seccomp
// filter kill it for `restart_syscall`.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (dprintf(1, "not %s (errno %d)\n", #condition, errno), _exit(70)))

enum { HOUR_MS = 3600 * 1000, LONG_WRITE = 1 << 20 };
static char data[LONG_WRITE], sink[1 << 16];
static sem_t started;

static __attribute__((noinline)) void wipe_stack(void) {
    volatile char below[8192];
    for (size_t index = 0; index < sizeof below; index++) below[index] = 0;
}

// Only a register points to its block, since `syscall` saves none on the stack.
static __attribute__((noinline)) void hold_a_block_in(long number, long first, void *second, long third, long fourth) {
    void *block = malloc(5000);
    wipe_stack();
    __asm__ volatile("" : "+r"(block));
    syscall(number, first, second, third, fourth, 0L, 0L);
    free(block);
}

static int socket_with(int option, const void *value, socklen_t size) {
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && write(ends[1], "ab", 2) == 2);
    REQUIRE(!value || setsockopt(ends[0], SOL_SOCKET, option, value, size) == 0);
    return ends[0];
}

static void endless_epoll(void) { epoll_wait(epoll_create1(0), (void *)sink, 1, -1); }
static void endless_poll(void) { poll(NULL, 0, -1); }
static void long_sleep(void) { nanosleep(&(struct timespec){3600, 0}, NULL); }
static void timed_epoll(void) { hold_a_block_in(SYS_epoll_pwait, epoll_create1(0), sink, 1, HOUR_MS); }
static void receive_all(void) { recv(socket_with(0, NULL, 0), sink, 4, MSG_WAITALL); }
static void low_water_mark(void) { recv(socket_with(SO_RCVLOWAT, &(int){4}, sizeof(int)), sink, 4, 0); }

static void timed_receive(void) {
    int end = socket_with(SO_RCVTIMEO, &(struct timeval){3600, 0}, sizeof(struct timeval));
    while (recv(end, sink, 2, 0) == 2) {}
}

static void timed_signal(void) {
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, SIGUSR1);
    sigtimedwait(&set, NULL, &(struct timespec){3600, 0});
}

static void long_write(void) {
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    hold_a_block_in(SYS_write, ends[1], data, LONG_WRITE, 0);
}

// With the least buffer, a socket takes such a write in two parts, and has no room for the second.
static void small_write(void) {
    int end = socket_with(SO_SNDBUF, &(int){1}, sizeof(int));
    while (write(end, data, 100) == 100 && write(end, data, 4000) == 4000) {}
}

static void work(unsigned rounds) {
    for (unsigned round = 0; round < rounds; round++) {
        void *volatile block = malloc(100);
        free(block);
    }
}

// These enter a call at any moment.
static void busy_epoll(void) {
    for (int epoll = epoll_create1(0);; work(2000)) REQUIRE(epoll_wait(epoll, (void *)sink, 1, 1) == 0);
}

static void busy_sleep(void) {
    for (;; work(200)) REQUIRE(nanosleep(&(struct timespec){0, 50000}, NULL) == 0);
}

static void busy_poll(void) {
    for (;; work(2000)) REQUIRE(poll(NULL, 0, 1) == 0);
}

// Its children often end during a stop, and their SIGCHLD, which it ignores, then goes to another thread.
static void busy_fork(void) {
    for (;;) {
        pid_t child = fork();
        if (child == 0) usleep(3000), _exit(0);
        REQUIRE(child > 0 && waitpid(child, NULL, 0) == child);
    }
}

static int stream[2];

static void stream_out(void) {
    for (;;) REQUIRE(write(stream[1], data, LONG_WRITE) == LONG_WRITE);
}

static void stream_in(void) {
    for (;; usleep(100)) REQUIRE(read(stream[0], sink, sizeof sink) > 0);
}

struct life { const char *name; void (*run)(void); };
#define LIFE(run) {#run, run}

static void *live(void *argument) {
    const struct life *life = argument;
    prctl(PR_SET_NAME, life->name);
    sem_post(&started);
    life->run();
    dprintf(1, "%s returned (errno %d)\n", life->name, errno);
    _exit(70);
}

static void start(const struct life *lives) {
    for (pthread_t thread; lives->run; lives++)
        REQUIRE(pthread_create(&thread, NULL, live, (void *)lives) == 0 && sem_wait(&started) == 0);
}

static __attribute__((noinline)) void lose_a_block(void) {
    void *volatile block = malloc(776);
    block = NULL;
    (void)block;
    work(1);
}

static void forbid_restarts(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_restart_syscall, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
}

static void on_dispatch(int signal) {
    (void)signal;
    __builtin_trap();
}

// It computes for ever, as an emulator may, and any system call of this thread would raise SIGSYS.
static void intercept_calls(void) {
    enum { SET_SYSCALL_USER_DISPATCH = 59 };
    static volatile char blocks;
    signal(SIGSYS, on_dispatch);
    REQUIRE(prctl(SET_SYSCALL_USER_DISPATCH, 1, 0, 0, &blocks) == 0);
    dprintf(1, "fine\n");
    for (blocks = 1;;) {}
}

int main(int argc, char **argv) {
    static const struct life asleep[] = {LIFE(endless_epoll), LIFE(endless_poll), LIFE(long_sleep), LIFE(timed_epoll),
        LIFE(receive_all), LIFE(low_water_mark), LIFE(timed_receive), LIFE(timed_signal), LIFE(long_write),
        LIFE(small_write), {0}};
    static const struct life busy[] = {LIFE(busy_epoll), LIFE(busy_sleep), LIFE(busy_poll), {0}};
    static const struct life forking[] = {LIFE(endless_epoll), LIFE(timed_epoll), LIFE(busy_fork), {0}};
    static const struct life streaming[] = {LIFE(stream_out), LIFE(stream_in), {0}};
    char byte;
    REQUIRE(argc > 1 && sem_init(&started, 0, 0) == 0 && pipe(stream) == 0);
    if (argc > 2) forbid_restarts();
    work(1);
    dprintf(1, "ready\n");
    REQUIRE(read(0, &byte, 1) == 1);
    if (!strcmp(argv[1], "asleep")) start(asleep);
    if (!strcmp(argv[1], "busy")) start(busy);
    if (!strcmp(argv[1], "forking")) start(forking);
    if (!strcmp(argv[1], "streaming")) start(streaming);
    if (!strcmp(argv[1], "dispatch")) intercept_calls();
    lose_a_block();
    wipe_stack();
    do {
        dprintf(1, "fine\n");
        if (!strcmp(argv[1], "alone")) REQUIRE(poll(&(struct pollfd){0, POLLIN, 0}, 1, HOUR_MS) == 1);
    } while (read(0, &byte, 1) == 1);
    return 0;
}
