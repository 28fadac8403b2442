// Writes to 16 MiB of a mapping. Before that, it frees a block (`freed`), keeps one (`kept`), or calls nothing.
#include "counted.h"

#include <sys/mman.h>

enum { GROWTH = 16 << 20 };

static void silent(void) {
    char *pages = mmap(NULL, GROWTH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(pages != MAP_FAILED);
    memset(pages, 1, GROWTH);
}

static void freed(void) { release(COUNT(malloc(100), 100)), silent(); }
static void kept(void) { COUNT(malloc(100), 100), silent(); }

SCENARIOS({"silent", silent}, {"freed", freed}, {"kept", kept})
