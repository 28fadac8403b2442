// Loads the library $LIBRARY once the trace runs, and then uses its $ALLOCATE and $FREE.
#include "counted.h"

#include <dlfcn.h>

static void *(*allocate)(size_t), (*deallocate)(void *);

FRAME static struct block in_library(size_t size) { return COUNT(allocate(size), size); }

static void load_and_use(void) {
    void *library = dlopen(getenv("LIBRARY"), RTLD_NOW);
    REQUIRE(library && (allocate = dlsym(library, getenv("ALLOCATE"))));
    REQUIRE(deallocate = dlsym(library, getenv("FREE")));
    await_start();
    for (int i = 0; i < 100; i++) {
        struct block block = in_library(100 + i);
        if (i % 4)
            forget(block), deallocate(block.at);
    }
}

SCENARIOS({"load", load_and_use})
