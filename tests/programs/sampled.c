// Patterns that a biased sampler gets wrong. `amount` is the number of rounds.
#include "counted.h"

#define SITE(name) \
    FRAME static struct block name(size_t size) { return COUNT(malloc(size), size); }
SITE(first)
SITE(second)
SITE(third)
SITE(fourth)

// Each round is 4 calls and 4096 bytes, so a fixed stride of either would always land on one site.
static void periodic(void) {
    for (long i = 0; i < amount; i++) {
        first(256);
        release(second(768));
        release(third(1024));
        release(fourth(2048));
    }
}

// One site has tiny and large blocks, so a weight taken from its average size would be wrong.
static void mixed(void) {
    uint64_t random = 1;
    for (long i = 0; i < amount; i++) {
        struct block block = first(next_random(&random) % 10 ? 200 : 20000);
        if (next_random(&random) % 2)
            release(block);
        release(second(16 << next_random(&random) % 10));
        if (i % 15 == 0)
            release(third(100000));
    }
}

SCENARIOS({"periodic", periodic}, {"mixed", mixed})
