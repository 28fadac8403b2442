/* A test that passes, and loses or keeps what each of its arguments names. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define SITE __attribute__((noinline, noclone))

struct node {
    struct node *next;
    char *name;
};

static void *volatile table, *volatile last;
static pthread_barrier_t started;

static void *filled(size_t size) { return memset(malloc(size), 1, size); }

/* An address that is left in a register or a dead frame could keep its block. */
SITE __attribute__((zero_call_used_regs("all"))) static void wipe_stack(void) {
    volatile char dead[16 << 10];
    for (size_t i = 0; i < sizeof dead; i++) dead[i] = 0;
}

SITE static void set_up(void) { table = memset(malloc(1 << 20), 1, 1 << 20); }

SITE static void leak(void) {
    last = memset(malloc(1000), 1, 1000);
    last = 0;
}

SITE static char *make_name(void) { return filled(50); }

SITE static struct node *make_node(struct node *next) {
    struct node *node = calloc(1, 200);
    node->next = next;
    return node;
}

/* A ring of five nodes that have names, and one name of its own: 1,300 bytes. */
SITE static void lose_ring(void) {
    struct node *first = NULL, *end = NULL;
    for (int i = 0; i < 6; i++) {
        last = make_name();
        if (i == 5) break;
        first = make_node(first);
        first->name = last;
        if (!end) end = first;
    }
    end->next = first;
    last = 0;
}

/* Leaves the address of a lost block wherever the frames of exit will be. */
SITE static void litter(void) {
    void *volatile slots[512];
    slots[0] = malloc(40);
    for (int i = 1; i < 512; i++) slots[i] = slots[0];
}

SITE static void spike(void) { free(last = filled(4 << 20)), last = 0; }

/* Its block is on its stack alone when the process ends. */
static void *hold(void *unused) {
    void *volatile held = filled(7000);
    pthread_barrier_wait(&started);
    while (held) pause();
    return unused;
}

static void *leak_and_end(void *unused) {
    leak();
    wipe_stack();
    return unused;
}

static void *leak_and_exit(void *main_thread) {
    if (main_thread) pthread_join(*(pthread_t *)main_thread, NULL);
    leak_and_end(NULL);
    exit(0);
}

/* LeakSanitizer does not look at the stack of a thread that has ended, so no dead frame can mislead it. */
static void *lose_apart(void *unused) {
    for (int i = 0; i < 100; i++) leak();
    lose_ring();
    return unused;
}

static void *run_rest(void *arguments) {
    execv("/proc/self/exe", arguments);
    abort();
}

static pthread_t start(void *(*work)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, argument)) abort();
    return thread;
}

SITE static void threads(void) {
    pthread_barrier_init(&started, NULL, 4);
    for (int i = 0; i < 3; i++) start(hold, NULL);
    pthread_barrier_wait(&started);
    pthread_join(start(leak_and_end, NULL), NULL);
}

SITE static void forks(void) {
    if (!fork()) {
        leak_and_end(NULL);
        exit(0);
    }
    wait(NULL);
}

/* A pointer in shared memory keeps its block reachable, whatever that memory is named. */
SITE static void note_in_shared_memory(void) {
    int file = memfd_create("heaptrace-test", 0);
    if (ftruncate(file, 4096)) abort();
    *(void **)mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) = filled(300);
}

static volatile sig_atomic_t handled;
static void handle(int signal) { handled += signal == SIGUSR1; }

/* A child gets its signals, stops and goes on, and its parent hears of each. */
SITE static void signals(void) {
    int status;
    signal(SIGUSR1, handle);
    pid_t child = fork();
    if (!child) {
        for (int i = 0; i < 20; i++) raise(SIGUSR1);
        raise(SIGSTOP);
        raise(handled == 20 ? SIGTERM : SIGKILL);
    }
    if (waitpid(child, &status, WUNTRACED) != child || !WIFSTOPPED(status)) abort();
    kill(child, SIGCONT);
    if (waitpid(child, &status, 0) != child || !WIFSIGNALED(status) || WTERMSIG(status) != SIGTERM) abort();
}

/* Waits for its input to end, in a call that any signal's stop would make fail. */
SITE static void await_end(void) {
    int poll = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN};
    epoll_ctl(poll, EPOLL_CTL_ADD, 0, &event);
    dprintf(1, "waiting %d\n", getpid());
    dprintf(1, epoll_wait(poll, &event, 1, -1) == 1 ? "woken\n" : "interrupted\n");
}

static void await_line(void) {
    char byte;
    if (write(1, "ready\n", 6) < 0 || read(0, &byte, 1) < 0) abort();
}

int main(int count, char **arguments) {
    static pthread_t main_thread;
    for (int at = 1; at < count; at++) {
        const char *word = arguments[at];
        if (!strcmp(word, "table")) set_up();
        else if (!strcmp(word, "leak")) for (int i = 0; i < 100; i++) leak();
        else if (!strcmp(word, "ring")) lose_ring();
        else if (!strcmp(word, "apart")) pthread_join(start(lose_apart, NULL), NULL);
        else if (!strcmp(word, "spike")) spike();
        else if (!strcmp(word, "threads")) threads();
        else if (!strcmp(word, "fork")) forks();
        else if (!strcmp(word, "shared")) note_in_shared_memory();
        else if (!strcmp(word, "signals")) signals();
        else if (!strcmp(word, "wait")) await_end();
        else if (!strcmp(word, "line")) await_line();
        else if (!strcmp(word, "killed")) raise(SIGKILL);
        else if (!strcmp(word, "user")) printf("user %d, %s\n", geteuid(), getenv("GREETING"));
        else if (!strcmp(word, "litter")) return litter(), 0;
        else if (!strcmp(word, "fail")) return 7;
        else if (!strcmp(word, "thread-exits")) pthread_join(start(leak_and_exit, NULL), NULL);
        else if (!strcmp(word, "thread-execs")) pthread_join(start(run_rest, arguments + at), NULL);
        else if (!strcmp(word, "main-ends")) main_thread = pthread_self(), start(leak_and_exit, &main_thread), pthread_exit(NULL);
        else abort();
        wipe_stack();
    }
}
