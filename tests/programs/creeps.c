/* Piles up too little for resident memory to show, in the way that its argument names. */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static void *volatile kept, *recent[4096];

/* Every 20 ms, this is 5 MB an hour. */
__attribute__((noipa)) static void drip(void) { kept = memset(malloc(28), 1, 28); }

/* Each block takes the place of an older one. */
__attribute__((noipa)) static void replace(size_t turn) {
    free(recent[turn % 4096]);
    recent[turn % 4096] = memset(malloc(200), 1, 200);
}

static void *idle(void *unused) {
    for (;;) pause();
    return unused;
}

static void open_some(const char *way, int count) {
    while (count--)
        if ((strcmp(way, "files") ? socket(AF_UNIX, SOCK_STREAM, 0) : open("/dev/null", O_RDONLY)) < 0) exit(4);
}

static void add_more(const char *way) {
    pthread_t thread;
    int threads = !strcmp(way, "threads"), children = !strcmp(way, "children");
    if (!threads && !children) open_some(way, 160);
    for (int i = 0; i < 12; i++) {
        if (threads && pthread_create(&thread, NULL, idle, NULL)) exit(4);
        if (children && !fork()) idle(NULL);
    }
}

int main(int count, char **arguments) {
    const char *way = arguments[1];
    struct pollfd input = {0, POLLIN, 0};
    if (strcmp(way, "children")) open_some(way, 46);
    for (size_t turn = 0; turn < 4096; turn++) replace(turn);
    if (write(1, "ready\n", 6) != 6) return 4;
    for (size_t turn = 0; !poll(&input, 1, 20); turn++) {
        if (!strcmp(way, "drip")) drip();
        if (!strcmp(way, "replace")) replace(turn);
    }
    add_more(way);
    if (write(1, "done\n", 5) != 5) return 4;
    for (char byte; read(0, &byte, 1) == 1;) {}
}
