// Times the forks of a bystander while a tracer attaches to another process, and while it detaches.
//
//     fork_stall CROWD COMMAND...
//
// CROWD idle processes share the C library with the target, which is named `chosen`. In COMMAND the word PID stands
// for the target's. The tracer must say `Tracing` on stderr, and end at SIGINT.
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { ROUNDS = 5, QUIET_MS = 1000 };

static void require(int holds, const char *what) {
    if (!holds)
        perror(what), exit(1);
}

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static pid_t start_idle(const char *name) {
    pid_t child = fork();
    require(child >= 0, "fork");
    if (!child)
        prctl(PR_SET_PDEATHSIG, SIGKILL), prctl(PR_SET_NAME, name), pause();
    return child;
}

// Forks once a millisecond until `said` gives `word` or ends, or with no `said` for a while.
static void time_forks(const char *phase, int said, const char *word) {
    double begun = now_ms(), longest = 0;
    char text[1 << 16] = "";
    for (size_t length = 0; said >= 0 ? !word || !strstr(text, word) : now_ms() < begun + QUIET_MS;) {
        double before = now_ms();
        pid_t child = fork();
        require(child >= 0, "fork");
        if (!child)
            _exit(0);
        double took = now_ms() - before;
        longest = took > longest ? took : longest;
        waitpid(child, NULL, 0);
        if (poll(&(struct pollfd){said, POLLIN, 0}, 1, 1) == 1) {
            ssize_t got = read(said, text + length, sizeof text - 1 - length);
            require(got > 0 || !word, text);
            if (got <= 0)
                break;
            length += word ? got : 0;
        }
    }
    printf("%s: longest fork %.1f ms in %.0f ms; ", phase, longest, now_ms() - begun);
}

int main(int argc, char **argv) {
    require(argc > 2, "usage: fork_stall CROWD COMMAND...");
    for (int left = atoi(argv[1]); left > 0; left--)
        start_idle("crowd");
    char pid[16];
    snprintf(pid, sizeof pid, "%d", start_idle("chosen"));
    for (char **word = argv + 2; *word; word++)
        *word = strcmp(*word, "PID") ? *word : pid;
    for (int round = 0; round < ROUNDS; round++) {
        time_forks("no trace", -1, NULL);
        int said[2];
        require(pipe2(said, O_CLOEXEC) == 0, "pipe");
        pid_t tracer = fork();
        require(tracer >= 0, "fork");
        if (!tracer) {
            dup2(said[1], 2), dup2(open("/dev/null", O_WRONLY), 1);
            execvp(argv[2], argv + 2);
            perror(argv[2]), _exit(1);
        }
        close(said[1]);
        time_forks("attach", said[0], "Tracing");
        kill(tracer, SIGINT);
        time_forks("detach", said[0], NULL);
        waitpid(tracer, NULL, 0), close(said[0]);
        puts(""), fflush(stdout);
    }
}
