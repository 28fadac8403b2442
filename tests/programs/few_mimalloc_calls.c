// Calls so little of mimalloc that a linker drops the rest, `mi_malloc` included.
#include "counted.h"

#include <mimalloc.h>

FRAME static void aligned_only(void) {
    for (size_t size = 1; size < 100000; size += 997) {
        struct block block = COUNT(mi_malloc_aligned(size, 16), size);
        if (size % 2)
            forget(block), mi_free(block.at);
    }
}

SCENARIOS({"aligned-only", aligned_only})
