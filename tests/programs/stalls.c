// Has a thread that cannot be stopped: it waits in vfork for a child that never goes on.
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

void *volatile kept;

static void *stall(void *unused) {
    if (vfork() == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (write(1, "ready\n", 6) == 6) pause();
        _exit(0);
    }
    return unused;
}

int main(void) {
    pthread_t thread;
    char byte;
    kept = malloc(100);
    if (pthread_create(&thread, NULL, stall, NULL)) return 2;
    while (read(0, &byte, 1) == 1 && write(1, "running\n", 8) == 8) {}
    return 0;
}
