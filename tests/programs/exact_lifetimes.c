// A process whose threads, children and image come and go.
#include "counted.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

FRAME static struct block first(size_t size) { return COUNT(malloc(size), size); }
FRAME static struct block second(size_t size) { return COUNT(malloc(size), size); }

static void leak(struct block (*site)(size_t)) {
    for (int i = 0; i < 100; i++) {
        struct block block = site(100 + i);
        if (i % 4)
            release(block);
    }
}

static void in_first(void) { leak(first); }
static void in_second(void) { leak(second); }

static void exit_at_once(void) {
    leak(first);
    print_counts();
    _exit(0);
}

static pthread_barrier_t main_may_go;

// pthread_exit would load libgcc, and allocate.
static void end_main_thread(void) { syscall(SYS_exit, 0); }

static void *outlive_main(void *before_the_trace) {
    if (!before_the_trace)
        pthread_barrier_wait(&main_may_go);
    for (char state = 0; state != 'Z'; usleep(1000)) {
        char stat[512] = {0};
        int file = open("/proc/self/stat", O_RDONLY);
        REQUIRE(read(file, stat, sizeof stat - 1) > 0 && close(file) == 0);
        state = strrchr(stat, ')')[2];
    }
    if (before_the_trace)
        await_start();
    leak(second);
    print_counts();
    while (await_line()) {}
    _exit(0);
}

static void start_heir(void) {
    pthread_barrier_init(&main_may_go, NULL, 2);
    REQUIRE(pthread_create(&(pthread_t){0}, NULL, outlive_main, NULL) == 0);
}

static void main_exits(void) {
    leak(first);
    pthread_barrier_wait(&main_may_go);
    end_main_thread();
}

static void main_exits_early(void) {
    REQUIRE(pthread_create(&(pthread_t){0}, NULL, outlive_main, "early") == 0);
    end_main_thread();
}

static char next_image[4096];

// With `amount` set, the new image starts work at once.
static void replace_image(long thread) {
    (void)thread;
    leak(first);
    print_counts();
    execl(next_image, next_image, amount ? "in-second-at-once" : "in-second", NULL);
    REQUIRE(!"exec failed");
}

static void find_image(void) { REQUIRE(realpath(getenv("NEXT_IMAGE"), next_image)); }
static void exec_in_main(void) { replace_image(0); }
static void start_exec_thread(void) { find_image(), start_crew(1, replace_image); }

static void second_at_once(void) {
    leak(second);
    print_counts();
    while (await_line()) {}
    _exit(0);
}

static void failed_exec(void) {
    leak(first);
    execl("/", "/", NULL);
    leak(second);
}

// A child's calls are not the parent's, though it frees copies of the parent's blocks.
static void children(void) {
    struct block inherited = first(500);
    pid_t child = fork();
    if (child == 0) {
        free(inherited.at);
        _exit(!malloc(7777));
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    if ((child = vfork()) == 0) {
        free(malloc(8888));
        _exit(0);
    }
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    leak(second);
}

SCENARIOS({"in-first", in_first}, {"in-second", in_second}, {"in-second-at-once", NULL, second_at_once},
          {"exit", exit_at_once}, {"main-exits", main_exits, start_heir},
          {"main-exits-early", NULL, main_exits_early}, {"exec", exec_in_main, find_image},
          {"exec-in-thread", run_crew, start_exec_thread}, {"failed-exec", failed_exec}, {"children", children})
