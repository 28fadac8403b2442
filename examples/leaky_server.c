/* A server with one leak, among allocations that are freed and a cache that stops growing. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CACHE_SLOTS 64
#define KEEP_FRAME __attribute__((noinline))

struct request {
    char *body;
    size_t length;
};

static char *cache[CACHE_SLOTS];

KEEP_FRAME static void read_body(struct request *request, unsigned id) {
    request->length = 1024 + id % 7 * 512;
    request->body = malloc(request->length); /* leaks when the request is rejected */
    memset(request->body, 'a' + id % 10, request->length);
}

KEEP_FRAME static void remember(unsigned id) {
    char key[32];
    snprintf(key, sizeof key, "request %u", id);
    free(cache[id % CACHE_SLOTS]);
    cache[id % CACHE_SLOTS] = strdup(key);
}

KEEP_FRAME static int handle_request(unsigned id) {
    struct request request;
    read_body(&request, id);
    if (request.body[0] == 'a')
        return 400;
    remember(id);
    free(request.body);
    return 200;
}

int main(void) {
    unsigned rejected = 0;
    /* It gives up after about ten minutes, in case it is forgotten. */
    for (unsigned id = 0; id < 600000; id++) {
        rejected += handle_request(id) != 200;
        usleep(1000);
    }
    printf("%u requests were rejected\n", rejected);
    return 0;
}
