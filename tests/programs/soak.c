/* The targets of the soak test. Each works until its input closes, and then prints "done". It aborts if a block
   loses its contents or a child does not exit with 0.

   threads   three threads allocate, and more come and go
   forks     children allocate, and then exit or run a program
   execs     the process replaces itself, at times from a thread other than the main one
   handler   a signal handler forks, so that a child also returns from the call that was interrupted */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static char *self;
static volatile sig_atomic_t is_child, forked;

static void check(int holds, const char *what, int figure) {
    if (holds) return;
    fprintf(stderr, "soak: %s (%#x)\n", what, figure);
    abort();
}

static void *allocate(void *unused) {
    for (int round = 0; round < 8; round++) {
        size_t size = round == 7 ? 300000 : 24u << round;
        unsigned char *block = round % 2 ? malloc(size) : calloc(1, size);
        void *aligned = NULL;
        check(block && !posix_memalign(&aligned, 64, size), "no block", round);
        memset(block, round, 24);
        block = realloc(block, 2 * size);
        check(block && block[0] == round && block[23] == round, "a block changed", round);
        free(aligned);
        free(block);
    }
    return unused;
}

static void *keep_allocating(void *unused) {
    for (;; usleep(50000)) allocate(unused);
    return unused;
}

static void reap(pid_t child) {
    int status = 0;
    check(child > 0, "no child", errno);
    while (waitpid(child, &status, 0) < 0) check(errno == EINTR, "no status", errno);
    check(status == 0, "a child failed", status);
}

static void *run_self(void *mode) {
    execl(self, self, mode, "again", NULL);
    check(0, "no exec", errno);
    return NULL;
}

static void fork_here(int number) {
    (void)number;
    if (!is_child && !forked) is_child = !(forked = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0));
}

static void fork_in_a_handler(void) {
    struct itimerval soon = {.it_value.tv_usec = 200 + rand() % 2000};
    forked = 0;
    setitimer(ITIMER_REAL, &soon, NULL);
    while (!is_child && !forked) allocate(NULL);
    if (is_child) _exit(0);
    reap(forked);
}

static void step(const char *mode, unsigned round) {
    pthread_t thread;
    if (!strcmp(mode, "threads")) {
        check(!pthread_create(&thread, NULL, allocate, NULL) && !pthread_join(thread, NULL), "no thread", 0);
    } else if (!strcmp(mode, "forks")) {
        pid_t child = fork();
        if (child == 0) {
            allocate(NULL);
            if (round % 2) run_self("once");
            exit(0);
        }
        reap(child);
    } else if (!strcmp(mode, "handler")) {
        fork_in_a_handler();
    } else if (round == 10) {
        if (rand() % 2) run_self("execs");
        check(!pthread_create(&thread, NULL, run_self, "execs"), "no thread", 0);
        for (;;) allocate(NULL);
    }
}

int main(int argc, char **argv) {
    self = argv[0];
    allocate(NULL);
    if (argc < 2 || !strcmp(argv[1], "once")) return argc < 2;
    struct timeval now;
    gettimeofday(&now, NULL);
    srand(now.tv_usec);
    /* heaptrace passes these on to a command. */
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    signal(SIGALRM, fork_here);
    pthread_t thread;
    int threads = !strcmp(argv[1], "threads") ? 3 : !strcmp(argv[1], "forks");
    while (threads--) check(!pthread_create(&thread, NULL, keep_allocating, NULL), "no thread", 0);
    if (argc == 2) dprintf(1, "ready\n");
    struct pollfd input = {.fd = 0, .events = POLLIN};
    for (unsigned round = 0; poll(&input, 1, 100) <= 0; round++) {
        allocate(NULL);
        step(argv[1], round);
    }
    dprintf(1, "done\n");
    return 0;
}
