// with_pid PID PROGRAM [ARGS]: runs the program as a child that has this pid.
#define _GNU_SOURCE
#include <linux/sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    pid_t pid = atoi(argv[1]);
    struct clone_args request = {.exit_signal = SIGCHLD, .set_tid = (uintptr_t)&pid, .set_tid_size = 1};
    long child = syscall(SYS_clone3, &request, sizeof request);
    if (child == 0)
        execv(argv[2], argv + 2);
    if (child <= 0) {
        printf("cannot run %s with pid %d: %m\n", argv[2], pid);
        return 1;
    }
    int status;
    return waitpid(child, &status, 0) != child || status != 0;
}
