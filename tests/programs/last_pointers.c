/* Leaves the last pointer to a block in the place that its argument names. With -DLIBRARY it is its own plug-in. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SITE __attribute__((noinline, noclone))

static __thread void *volatile own;

void *keep_in_own(void *size) {
    own = malloc((size_t)size);
    return NULL;
}

#ifndef LIBRARY
static pthread_t unjoined;
static volatile pid_t unjoined_id;

static void *ignore(void *block) { return block ? NULL : block; }
static void *give(void *size) { return malloc((size_t)size); }

static void *give_and_sign(void *size) {
    unjoined_id = syscall(SYS_gettid);
    return give(size);
}

static pthread_t start(void *(*work)(void *), void *argument) {
    pthread_t thread;
    if (!work || pthread_create(&thread, NULL, work, argument)) abort();
    return thread;
}

/* 15,000 bytes are lost. The 16,000 that a join could still fetch are not. Each thread has a stack of its own. */
SITE static void threads(const char *plug_in) {
    void *(*keep_in_theirs)(void *) = dlsym(dlopen(plug_in, RTLD_NOW), "keep_in_own");
    unjoined = start(give_and_sign, (void *)16000);
    pthread_t joined[] = {start(ignore, malloc(1000)), start(give, (void *)2000), start(keep_in_own, (void *)4000),
                          start(keep_in_theirs, (void *)8000)};
    for (int i = 0; i < 4; i++) pthread_join(joined[i], NULL);
    while (!unjoined_id || !syscall(SYS_tgkill, getpid(), unjoined_id, 0)) usleep(1000);
}

SITE static void kernel(void) {
    struct epoll_event event = {EPOLLIN, {.ptr = malloc(1000)}};
    struct sigevent notice = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1, .sigev_value.sival_ptr = malloc(2000)};
    timer_t timer;
    if (epoll_ctl(epoll_create1(0), EPOLL_CTL_ADD, eventfd(0, 0), &event)) abort();
    if (timer_create(CLOCK_MONOTONIC, &notice, &timer)) abort();
}

/* Leaves the address of a lost block wherever later frames will be. */
SITE static void litter(void) {
    void *volatile slots[512];
    slots[0] = malloc(5000);
    for (int i = 1; i < 512; i++) slots[i] = slots[0];
}

SITE __attribute__((zero_call_used_regs("all"))) static void wipe(void) {
    volatile char dead[16 << 10];
    for (size_t i = 0; i < sizeof dead; i++) dead[i] = 0;
}

SITE static void leave(void) {
    if (getpid()) exit(0);
}

/* One block is in a register that calls preserve, and one is on the stack. */
SITE static void hold_and_leave(void) {
    void *in_register = malloc(1000), *volatile on_stack = malloc(2000);
    wipe();
    leave();
    free(in_register);
    free(on_stack);
}

static void *outlive(void *main_thread) {
    pthread_join((pthread_t)main_thread, NULL);
    exit(0);
}

int main(int count, char **words) {
    const char *place = count > 1 ? words[1] : "";
    if (!strcmp(place, "threads")) threads(words[2]);
    else if (!strcmp(place, "empty")) keep_in_own(0), own = NULL;
    else if (!strcmp(place, "kernel")) kernel();
    else if (!strcmp(place, "exit")) litter(), exit(0);
    else if (!strcmp(place, "_exit")) litter(), _exit(0);
    else if (!strcmp(place, "main")) start(outlive, (void *)pthread_self()), litter(), pthread_exit(NULL);
    else if (!strcmp(place, "held")) hold_and_leave();
    else abort();
    wipe();
    if (!strcmp(place, "kernel") && count > 2) puts("ready"), fflush(stdout), getchar();
}
#endif
