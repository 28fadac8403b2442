// Does all that a patch could upset, and checks itself. It says "ready", answers each line with "alive",
// and at the end of its input says "unharmed". The argument is `storm`, or the state of a single thread.
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <malloc.h>
#include <new>
#include <poll.h>
#include <pthread.h>
#include <stdexcept>
#include <string>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <thread>
#include <ucontext.h>
#include <unistd.h>
#include <vector>

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (dprintf(1, "line %d: not %s (errno %d)\n", __LINE__, #condition, errno), _exit(70)))

static std::atomic<bool> ending;
static std::atomic<long> handled;

static uint32_t next_random(uint64_t &state) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 33;
}

// Each block holds a pattern, so that one which is handed out twice shows.
static void churn(uint64_t &random, int rounds) {
    struct { unsigned char *at; size_t size; bool by_new; } held[16] = {};
    auto release = [](auto &block) {
        REQUIRE(!block.at || (block.at[0] == (unsigned char)block.size && block.at[block.size - 1] == block.at[0]));
        block.by_new ? delete[] block.at : free(block.at);
    };
    for (int round = 0; round < rounds; round++) {
        auto &block = held[next_random(random) % 16];
        size_t size = 1 + next_random(random) % (round % 64 ? 500 : 200000);
        int way = next_random(random) % 7;
        void *at = nullptr;
        if (way == 0 && !block.by_new)
            at = realloc(block.at, size);
        else
            release(block);
        errno = 1234;
        switch (at ? -1 : way) {
        case -1: break;
        case 1: at = calloc(size, 1); break;
        case 2: at = memalign(16 << round % 3, size); break;
        case 3: REQUIRE(posix_memalign(&at, 64, size) == 0); break;
        case 4: at = new unsigned char[size]; break;
        default: at = malloc(size);
        }
        REQUIRE(at && errno == 1234);
        block = {(unsigned char *)at, size, way == 4};
        block.at[0] = block.at[size - 1] = size;
    }
    for (auto &block : held)
        release(block);
}

static void throw_and_catch() {
    static volatile size_t too_much = size_t(1) << 45;
    int caught = 0;
    try { throw std::runtime_error(std::string(100, 'x')); } catch (const std::runtime_error &) { caught++; }
    try { char *volatile at = new char[too_much + (too_much >> 1)]; delete[] at; caught++; } catch (const std::bad_alloc &) { caught++; }
    REQUIRE(caught == 2);
}

static void cancel_a_thread() {
    struct Guard { bool &ran; ~Guard() { ran = true; } };
    bool ran = false;
    pthread_t thread;
    auto life = [](void *ran) -> void * {
        Guard guard{*(bool *)ran};
        for (uint64_t random = 1;; pthread_testcancel())
            churn(random, 20);
    };
    REQUIRE(pthread_create(&thread, nullptr, life, &ran) == 0 && pthread_cancel(thread) == 0);
    REQUIRE(pthread_join(thread, nullptr) == 0 && ran);
}

static void fork_a_child(uint64_t &random) {
    pid_t child = fork();
    if (child == 0)
        churn(random, 200), _exit(3);
    int status = 0;
    REQUIRE(child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 3);
}

static void mask(int how, int signal) {
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, signal);
    pthread_sigmask(how, &set, nullptr);
}

static void require_mask() {
    sigset_t set;
    pthread_sigmask(SIG_BLOCK, nullptr, &set);
    REQUIRE(sigismember(&set, SIGUSR2) && !sigismember(&set, SIGUSR1));
}

// False at the end of the input. No call here may fail with EINTR.
static bool answer() {
    char byte;
    ssize_t count = read(0, &byte, 1);
    REQUIRE(count >= 0);
    require_mask();
    return count && dprintf(1, "alive\n");
}

static void await_by_epoll(int fd) {
    int epoll = epoll_create1(0);
    epoll_event event = {EPOLLIN, {}};
    REQUIRE(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) == 0 && epoll_wait(epoll, &event, 1, -1) == 1);
    close(epoll);
}

// Its mask differs while it waits.
static void await_by_ppoll() {
    sigset_t none;
    sigemptyset(&none);
    pollfd input = {0, POLLIN, 0};
    REQUIRE(ppoll(&input, 1, nullptr, &none) == 1);
}

static bool has_input() {
    pollfd input = {0, POLLIN, 0};
    return poll(&input, 1, 0) == 1;
}

static void await_by_sleeping() {
    for (timespec time = {0, 100000000}; !has_input();)
        REQUIRE(nanosleep(&time, nullptr) == 0);
}

// Keeps its state in registers, the widest that the processor has.
#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static void count_in_registers() {
    typedef double Lanes __attribute__((vector_size(64)));
    const long rounds = 3000000;
    Lanes sums = {}, steps = {1, 2, 3, 4, 5, 6, 7, 8};
    long count = 0;
    for (long round = 0; round < rounds; round++) {
        sums += steps;
        count += 3;
        __asm__ volatile("" : "+r"(count));
    }
    for (int lane = 0; lane < 8; lane++)
        REQUIRE(sums[lane] == double(rounds) * (lane + 1) && count == 3 * rounds);
}

static void storm() {
    static const size_t LONG_WRITE = 1 << 20;
    int end[2], full[2];
    setpriority(PRIO_PROCESS, 0, 19);
    REQUIRE(pipe(end) == 0 && pipe(full) == 0);
    struct sigaction action = {};
    action.sa_handler = [](int) { handled++; };
    action.sa_flags = SA_RESTART;
    sigaction(SIGALRM, &action, nullptr);
    mask(SIG_BLOCK, SIGALRM);
    std::vector<std::thread> threads;
    threads.emplace_back([&] { char byte; REQUIRE(read(end[0], &byte, 1) == 1); });
    threads.emplace_back([&] { await_by_epoll(end[0]); });
    // While the others are stopped, even a signal that the process ignores would go to this thread.
    threads.emplace_back([&] {
        mask(SIG_BLOCK, SIGCHLD);
        REQUIRE(write(full[1], std::string(LONG_WRITE, 'x').data(), LONG_WRITE) == LONG_WRITE);
    });
    pollfd written = {full[0], POLLIN, 0};
    REQUIRE(poll(&written, 1, -1) == 1);
    threads.emplace_back([] { sigset_t set; sigemptyset(&set), sigaddset(&set, SIGUSR2); REQUIRE(sigwaitinfo(&set, nullptr) == SIGUSR2); });
    for (int index = 0; index < 16; index++)
        threads.emplace_back([index] {
            mask(SIG_UNBLOCK, SIGALRM);
            for (uint64_t random = index; !ending; require_mask()) {
                churn(random, 2000);
                index == 0 ? fork_a_child(random) : index == 1 ? cancel_a_thread() : index == 2 ? throw_and_catch() : (void)0;
            }
        });
    itimerval often = {{0, 1000}, {0, 1000}};
    setitimer(ITIMER_REAL, &often, nullptr);
    dprintf(1, "ready\n");
    while (answer()) {}
    ending = true;
    REQUIRE(write(end[1], "ab", 2) == 2 && pthread_kill(threads[3].native_handle(), SIGUSR2) == 0);
    static char drained[LONG_WRITE];
    for (size_t left = LONG_WRITE; left;)
        left -= read(full[0], drained, left);
    for (auto &thread : threads)
        thread.join();
    REQUIRE(handled > 0);
}

// Waits on a stack that is too short for a signal's frame, above memory that must stay as it is.
static void await_in_coroutine() {
    static struct { char below[8192], stack[1024]; } memory;
    static ucontext_t caller, coroutine;
    getcontext(&coroutine);
    coroutine.uc_stack = {memory.stack, 0, sizeof memory.stack};
    coroutine.uc_link = &caller;
    makecontext(&coroutine, [] { static pollfd input = {0, POLLIN, 0}; poll(&input, 1, -1); }, 0);
    swapcontext(&caller, &coroutine);
    for (char byte : memory.below)
        REQUIRE(byte == 0);
}

int main(int, char **argv) {
    std::string state = argv[1];
    mask(SIG_BLOCK, SIGUSR2);
    static char signal_stack[1 << 16];
    stack_t stack = {signal_stack, 0, sizeof signal_stack};
    sigaltstack(&stack, nullptr);
    if (state == "storm") {
        storm();
    } else {
        uint64_t random = 1;
        dprintf(1, "ready\n");
        do {
            churn(random, 300);
            if (state == "epoll")
                await_by_epoll(0);
            else if (state == "ppoll")
                await_by_ppoll();
            else if (state == "coroutine")
                await_in_coroutine();
            else if (state == "sleep")
                await_by_sleeping();
            while (state == "compute" && !has_input())
                count_in_registers();
        } while (answer());
    }
    REQUIRE(sigaltstack(nullptr, &stack) == 0 && stack.ss_sp == signal_stack);
    dprintf(1, "unharmed\n");
}
