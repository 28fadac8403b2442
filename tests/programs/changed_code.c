// Changes its own code, before it is ready if `amount` is not zero, and else when it is told to work.
#include "counted.h"
#include <sys/mman.h>

extern char __executable_start[], etext[];
enum { CODE = PROT_READ | PROT_EXEC, DATA = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

static char *page_of(void *address) { return (char *)((uintptr_t)address & -(uintptr_t)getpagesize()); }
static size_t code_size(void) { return page_of(etext + getpagesize() - 1) - __executable_start; }

static void *copy_of_code(void) {
    return memcpy(mmap(NULL, code_size(), DATA, ANONYMOUS, -1, 0), __executable_start, code_size());
}

// Puts a finished copy in the code's place.
static void swap_in(void) {
    void *copy = copy_of_code();
    REQUIRE(mprotect(copy, code_size(), CODE) == 0);
    REQUIRE(mremap(copy, code_size(), code_size(), MREMAP_MAYMOVE | MREMAP_FIXED, __executable_start) != MAP_FAILED);
}

// Maps a file that holds a copy, as hugetlbfs needs.
static void map_file(void) {
    int file = memfd_create("code", 0);
    REQUIRE(write(file, __executable_start, code_size()) == (ssize_t)code_size());
    REQUIRE(mmap(__executable_start, code_size(), CODE, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED);
}

// Maps empty memory over the allocator's pages and fills it afterwards, as Node.js does.
static void refill(void) {
    char *start = page_of(malloc);
    size_t size = 2 * getpagesize();
    REQUIRE(page_of(refill) < start && page_of(mmap) >= start + size && page_of(mprotect) >= start + size);
    volatile char *copy = (char *)copy_of_code() + (start - __executable_start);
    REQUIRE(mmap(start, size, DATA, ANONYMOUS | MAP_FIXED, -1, 0) == start);
    for (size_t index = 0; index < size; index++)
        start[index] = copy[index];
    REQUIRE(mprotect(start, size, CODE) == 0);
}

static void make_writable(void) { REQUIRE(mprotect(page_of(free), 2 * getpagesize(), CODE | DATA) == 0); }

// Has `free` return at once, where another tool would put its jump.
static void hook(void) {
#ifdef __x86_64__
    static const unsigned char replacement[] = {0xe9, 0, 0, 0, 0, 0xc3};
#else
    static const unsigned replacement[] = {0x14000001, 0xd65f03c0};
#endif
    make_writable();
    memcpy(free, replacement, sizeof replacement);
    __builtin___clear_cache((char *)free, (char *)free + sizeof replacement);
    REQUIRE(mprotect(page_of(free), 2 * getpagesize(), CODE) == 0);
}

FRAME static void leak(void) { COUNT(malloc(1000), 1000); }
FRAME static void churn(void) { release(COUNT(malloc(50), 50)); }

static atomic_long churned;

static void *churn_on(void *unused) {
    for (;; churned++)
        free(malloc(50));
    return unused;
}

// Other threads are in the allocator as the copy takes its place.
static void swap_under_load(void) {
    for (int index = 0; index < 2; index++)
        REQUIRE(pthread_create(&(pthread_t){0}, NULL, churn_on, NULL) == 0);
    while (churned < 100) {}
    swap_in();
}

#define CHANGE(name)                                 \
    static void name##_first(void) {                 \
        if (amount)                                  \
            name();                                  \
    }                                                \
    static void name##_later(void) {                 \
        churn();                                     \
        if (!amount)                                 \
            name();                                  \
        for (int round = 0; round < 1000; round++) { \
            leak();                                  \
            churn();                                 \
        }                                            \
    }
#define SCENARIO(name) {#name, name##_later, name##_first}

CHANGE(swap_in) CHANGE(swap_under_load) CHANGE(map_file) CHANGE(refill) CHANGE(make_writable) CHANGE(hook)

SCENARIOS(SCENARIO(swap_in), SCENARIO(swap_under_load), SCENARIO(map_file),
          SCENARIO(refill), SCENARIO(make_writable), SCENARIO(hook))
