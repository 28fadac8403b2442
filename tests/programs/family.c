// Processes that fork and exec. Each prints "pid N" and its own counts, which start empty.
#include "counted.h"

#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>

FRAME static struct block in_parent(size_t size) { return COUNT(malloc(size), size); }
FRAME static struct block in_child(size_t size) { return COUNT(calloc(1, size), size); }
FRAME static struct block in_thread(size_t size) { return COUNT(malloc(size), size); }
FRAME static struct block after_exec(size_t size) { return COUNT(malloc(size), size); }

// Which generation or sibling this is, so that no two processes have the same figures.
static int rank;

static void leak(struct block (*site)(size_t)) {
    for (int i = 0; i < 8 + rank % 16; i++) {
        struct block block = site(100 + rank + i);
        if (i % 4)
            release(block);
    }
}

static void report(void) {
    REQUIRE(lockf(1, F_LOCK, 0) == 0);
    say("pid %d", getpid());
    print_counts();
    REQUIRE(lockf(1, F_ULOCK, 0) == 0);
}

static void drop_heap(void) {
    for (struct site *site = __start_sites; site < __stop_sites; site++)
        site->live_count = site->live_bytes = 0;
}

static pid_t spawn(void (*life)(void)) {
    rank++;
    pid_t child = fork();
    REQUIRE(child >= 0);
    if (child)
        return child;
    for (struct site *site = __start_sites; site < __stop_sites; site++)
        *site = (struct site){site->name, .min = UINT64_MAX};
    life();
    _exit(0);
}

static void reap(void) {
    for (int status; wait(&status) > 0;)
        REQUIRE(status == 0);
}

static void finish(void) { reap(), report(), _exit(0); }
static void brief(void) { leak(in_child), report(); }

static struct block inherited;
static void frees_a_copy(void) { free(inherited.at), brief(); }

// The pipe's end tells it that the parent and the brief siblings have gone.
static int gone[2];
static void late(void) {
    leak(in_child);
    close(gone[1]);
    REQUIRE(read(gone[0], &(char){0}, 1) == 0);
    brief();
}

static void siblings(void) {
    inherited = in_parent(5000);
    REQUIRE(pipe(gone) == 0);
    for (int i = 0; i < 12; i++) {
        spawn(i % 3 ? frees_a_copy : late);
        leak(in_parent);
    }
    report();
    _exit(0);
}

static void descend(void) {
    leak(in_child);
    if (rank < 4)
        spawn(descend);
    reap();
    brief();
}

static void generations(void) { leak(in_parent), spawn(descend), finish(); }

// On one CPU the scheduler switches straight from a process to its child.
static void use_one_cpu(void) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    REQUIRE(sched_setaffinity(0, sizeof one, &one) == 0);
}

// As `descend`, but nobody exits until the last has got another line.
static void descend_and_wait(void) {
    leak(in_child);
    if (rank < 4)
        spawn(descend_and_wait);
    else
        await_start();
    reap();
    brief();
}

static void lasting_generations(void) { leak(in_parent), spawn(descend_and_wait), finish(); }

static void thread_job(long index) {
    leak(in_thread);
    if (index == 0)
        spawn(brief);
}

static void threaded(void) { start_crew(3, thread_job), run_crew(), reap(), brief(); }
static void threads(void) { spawn(threaded), spawn(threaded), leak(in_parent), finish(); }

// Of `amount` threads, ten spread over the crowd and the last one fork.
static void forks_if_chosen(long index) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&turn);
    in_thread(24);
    if (index % (amount / 10) == 0 || index == amount - 1)
        spawn(brief), reap();
    pthread_mutex_unlock(&turn);
}

static void start_many(void) {
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 256 << 10);
    pthread_setattr_default_np(&small);
    start_crew(amount, forks_if_chosen);
}

static void many_threads(void) {
    run_crew(), report(), say("end");
    while (await_line()) {}
    _exit(0);
}

static char *next_image[] = {"/proc/self/exe", "new-image", NULL};
static void new_image(void) { leak(after_exec), report(), _exit(0); }

static void replace_image(void) {
    leak(in_child);
    drop_heap();
    report();
    execv(next_image[0], next_image);
    REQUIRE(!"exec failed");
}

static void execs(void) {
    next_image[0] = getenv("NEXT_IMAGE") ?: next_image[0];
    for (int i = 0; i < 3; i++) {
        spawn(replace_image);
        REQUIRE(posix_spawn(&(pid_t){0}, next_image[0], NULL, NULL, next_image, environ) == 0);
        leak(in_parent);
    }
    finish();
}

// `amount` children, four at a time, of which every fourth runs a new image.
static void crowd(void) {
    for (int i = 0; i < amount; i++) {
        spawn(i % 4 ? brief : replace_image);
        if (i % 4 == 3)
            reap();
    }
    reap();
    say("end");
}

static void runs_new_images(void) {
    for (int i = 0; i < amount; i++)
        spawn(replace_image), reap();
}

// Six processes start `amount` programs each, all at once.
static void storm(void) {
    for (int i = 0; i < 6; i++)
        spawn(runs_new_images);
    finish();
}

static void unreported(void) { free(in_child(4321).at); }

// For each line, `amount` children that allocate once.
static void churn(void) {
    do {
        for (int i = 0; i < amount; i++)
            spawn(unreported), reap();
        say("end");
    } while (await_line());
    _exit(0);
}

static void leaker(void) {
    for (int i = 0; i < 64; i++)
        in_parent(1 << 20);
    report();
    while (await_line()) {}
    _exit(0);
}

static void idle(void) {
    say("child %d", getpid());
    while (await_line())
        free(malloc(7777)), say("allocated");
}

static void idle_child(void) { spawn(idle), leak(in_parent), finish(); }

static int go[2];

static void waiting_worker(void) {
    leak(in_child);
    REQUIRE(read(go[0], &(char){0}, 1) == 1);
    brief();
}

static void run_other(void) {
    execl(getenv("NEXT_IMAGE"), "other", "other", NULL);
    REQUIRE(!"exec failed");
}

static void other(void) { prctl(PR_SET_PDEATHSIG, SIGKILL), say("other %d", getpid()), pause(); }

// Starts a worker and another program, and after a second line one more worker.
static void hands_over(void) {
    REQUIRE(pipe(go) == 0);
    pid_t worker = spawn(waiting_worker);
    say("worker %d", worker);
    pid_t stranger = spawn(run_other);
    await_line();
    REQUIRE(kill(stranger, SIGKILL) == 0 && waitpid(stranger, NULL, 0) == stranger && write(go[1], "", 1) == 1);
    spawn(brief), leak(in_parent), finish();
}

SCENARIOS({"siblings", siblings}, {"generations", generations}, {"threads", threads}, {"execs", execs},
          {"new-image", NULL, new_image}, {"crowd", crowd}, {"storm", storm},
          {"churn", churn}, {"leaker", leaker},
          {"generations-on-one-cpu", generations, use_one_cpu},
          {"lasting-generations", lasting_generations, use_one_cpu},
          {"hands-over", hands_over}, {"other", NULL, other},
          {"idle-child", idle_child}, {"many-threads", many_threads, start_many})
