// Grows and shrinks the address space. The counts are of whole pages, and what is given back is not live.
#include "counted.h"

#include <fcntl.h>
#include <sys/mman.h>

#define PAGES(n) ((size_t)(n) * getpagesize())
#define WRITABLE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

static struct block give_back(struct block block, int pages) {
    block.site->live_bytes -= PAGES(pages);
    return block;
}

FRAME static struct block by_sbrk(int pages) { return COUNT(sbrk(PAGES(pages)), PAGES(pages)); }

// A byte into the last page takes all of it.
FRAME static struct block by_mmap(int pages) {
    void *at = mmap(NULL, PAGES(pages - 1) + 1, WRITABLE, ANONYMOUS, -1, 0);
    REQUIRE(at != MAP_FAILED);
    return COUNT(at, PAGES(pages));
}

FRAME static void *by_mremap(void *at, int from, int to) {
    at = mremap(at, PAGES(from), PAGES(to), MREMAP_MAYMOVE);
    REQUIRE(at != MAP_FAILED);
    return at;
}

static void unmap(struct block block, int first, int pages) {
    REQUIRE(munmap((char *)give_back(block, pages).at + PAGES(first), PAGES(pages)) == 0);
}

static void align_break(void) { sbrk(PAGES(1) - (uintptr_t)sbrk(0) % PAGES(1)); }

static void moving_break(void) {
    for (int i = 0; i < 10; i++) {
        give_back(by_sbrk(30), 12);
        sbrk(-PAGES(12));
    }
}

static void mappings(void) {
    for (int i = 0; i < 10; i++) {
        by_mmap(7);
        unmap(by_mmap(20), 0, 20);
    }
}

static void partial(void) {
    struct block head = by_mmap(10), middle = by_mmap(30), tail = by_mmap(50);
    unmap(head, 0, 3), unmap(middle, 10, 5), unmap(tail, 43, 7);
    // Once more over the hole, and a page on each side of it.
    REQUIRE(munmap((char *)give_back(middle, 2).at + PAGES(9), PAGES(7)) == 0);
}

static void remapped(void) {
    by_mremap(by_mmap(10).at, 10, 1000);
    by_mremap(by_mmap(40).at, 40, 15);
    REQUIRE(munmap(by_mremap(by_mmap(5).at, 5, 300), PAGES(300)) == 0);
}

static void no_growth(void) {
    struct block kept = by_mmap(9);
    REQUIRE(mmap(NULL, SIZE_MAX / 2, WRITABLE, ANONYMOUS, -1, 0) == MAP_FAILED);
    REQUIRE(mremap(kept.at, PAGES(9), SIZE_MAX / 2, MREMAP_MAYMOVE) == MAP_FAILED);
    REQUIRE(munmap((char *)kept.at + 1, PAGES(4)) != 0);
    REQUIRE(brk((void *)(UINTPTR_MAX / 2)) != 0);
    REQUIRE(mprotect(NULL, PAGES(4), WRITABLE) != 0);
    REQUIRE(mprotect(kept.at, PAGES(9), WRITABLE) == 0);
    REQUIRE(mmap(NULL, PAGES(5000), PROT_NONE, ANONYMOUS, -1, 0) != MAP_FAILED);
    REQUIRE(mmap(NULL, PAGES(2), PROT_READ, MAP_PRIVATE, open("/proc/self/exe", O_RDONLY), 0) != MAP_FAILED);
}

static char *earlier;

static void map_earlier(void) { earlier = mmap(NULL, PAGES(300), WRITABLE, ANONYMOUS, -1, 0); }

// As an allocator purges its memory, guards it, and gives it up for a while.
static void reused(void) {
    struct block kept = by_mmap(9);
    REQUIRE(mmap(kept.at, PAGES(5), WRITABLE, ANONYMOUS | MAP_FIXED, -1, 0) == kept.at);
    REQUIRE(mmap(earlier, PAGES(100), WRITABLE, ANONYMOUS | MAP_FIXED, -1, 0) == earlier);
    REQUIRE(mprotect(earlier, PAGES(200), PROT_NONE) == 0 && mprotect(earlier, PAGES(200), WRITABLE) == 0);
    REQUIRE(mmap(earlier, PAGES(300), PROT_NONE, ANONYMOUS | MAP_FIXED, -1, 0) == earlier);
    REQUIRE(mmap(earlier, PAGES(300), WRITABLE, ANONYMOUS | MAP_FIXED, -1, 0) == earlier);
}

static void turnover(void) {
    by_mmap((1 << 20) / getpagesize());
    REQUIRE(munmap(earlier, 1 << 20) == 0);
}

FRAME static void through_malloc(long thread) {
    (void)thread;
    for (int i = 0; i < 200; i++)
        REQUIRE(malloc(50000));
}

static void main_arena(void) { through_malloc(0); }
static void start_thread(void) { start_crew(1, through_malloc); }

static void touched(void) {
    struct block block = by_mmap((64 << 20) / getpagesize());
    memset(block.at, 1, block.size);
}

SCENARIOS({"brk", moving_break, align_break}, {"mmap", mappings}, {"partial", partial}, {"mremap", remapped},
          {"no-growth", no_growth}, {"main-arena", main_arena}, {"thread-arena", run_crew, start_thread},
          {"reused", reused, map_earlier}, {"turnover", turnover, map_earlier}, {"touched", touched})
