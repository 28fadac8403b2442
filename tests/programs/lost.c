// Loses some linked structures and keeps others: lost lists|cycles|interior|threads
// Prints "ready", then exits at the end of its input without cleaning up.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct node {
    struct node *next;
    char *name;
    long payload[3];
};

void *volatile kept[100];
void *volatile sink;
static __thread void *volatile own;
static pthread_barrier_t started;

// Two blocks for each node.
__attribute__((noinline)) static struct node *list(int length, int closed) {
    struct node *head = NULL, *tail = NULL;
    for (int i = 0; i < length; i++) {
        struct node *node = calloc(1, sizeof *node);
        node->name = strdup("a node's name");
        node->next = head;
        head = node;
        if (!tail) tail = node;
    }
    if (closed) tail->next = head;
    return head;
}

static void *stay(void *unused) {
    own = list(30, 0);
    void *volatile on_stack = list(20, 1);
    for (int i = 0; i < 100; i++) sink = list(1, 0);
    pthread_barrier_wait(&started);
    while (on_stack) pause();
    return unused;
}

// What it holds is lost when it ends, though glibc keeps its stack.
static void *leave(void *unused) {
    own = list(100, 0);
    void *volatile on_stack = list(100, 0);
    return on_stack ? unused : NULL;
}

static void threads(void) {
    pthread_t ids[16];
    pthread_barrier_init(&started, NULL, 17);
    for (int i = 0; i < 16; i++) pthread_create(&ids[i], NULL, stay, NULL);
    pthread_barrier_wait(&started);
    for (int i = 0; i < 3; i++) pthread_create(&ids[i], NULL, leave, NULL);
    for (int i = 0; i < 3; i++) pthread_join(ids[i], NULL);
}

// Calls leave pointers just below the stack pointer, where a census has to take them for live.
__attribute__((noinline)) static void wipe_stack(void) {
    volatile char below[8192];
    for (size_t i = 0; i < sizeof below; i++) below[i] = 0;
}

int main(int count, char **arguments) {
    if (count != 2) return 2;
    int closed = !strcmp(arguments[1], "cycles");
    if (!strcmp(arguments[1], "threads")) {
        threads();
    } else {
        size_t offset = strcmp(arguments[1], "interior") ? 0 : 16;
        for (int i = 0; i < 100; i++) {
            sink = list(20, closed);
            kept[i] = (char *)list(10, closed) + offset;
        }
    }
    sink = NULL;
    wipe_stack();
    char byte;
    _exit(write(1, "ready\n", 6) != 6 || read(0, &byte, 1) < 0);
}
