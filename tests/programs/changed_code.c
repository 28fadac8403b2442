// Changes the code that holds `malloc`, its own or a library's: before it is ready if `amount` is not zero, and else when it is told to work.
#include "counted.h"
#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { CODE = PROT_READ | PROT_EXEC, DATA = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

static char *page_of(void *address) { return (char *)((uintptr_t)address & -(uintptr_t)getpagesize()); }

// The pages of the segment that holds `malloc`.
static char *code;
static size_t code_size;
static const char *code_file;

static int find_code_in(struct dl_phdr_info *file, size_t size, void *unused) {
    (void)size, (void)unused;
    for (const ElfW(Phdr) *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum; part++) {
        char *start = (char *)(file->dlpi_addr + part->p_vaddr), *end = start + part->p_memsz;
        if (part->p_type == PT_LOAD && start <= (char *)malloc && (char *)malloc < end)
            code = page_of(start), code_size = page_of(end + getpagesize() - 1) - code, code_file = file->dlpi_name;
    }
    return 0;
}

__attribute__((constructor)) static void find_code(void) { dl_iterate_phdr(find_code_in, NULL); }

static void *copy_of_code(void) { return memcpy(mmap(NULL, code_size, DATA, ANONYMOUS, -1, 0), code, code_size); }

// Puts a finished copy in the code's place.
static void swap_in(void) {
    void *copy = copy_of_code();
    REQUIRE(mprotect(copy, code_size, CODE) == 0);
    REQUIRE(mremap(copy, code_size, code_size, MREMAP_MAYMOVE | MREMAP_FIXED, code) != MAP_FAILED);
}

static int file_of(char *start, size_t size) {
    int file = memfd_create("code", 0);
    REQUIRE(write(file, start, size) == (ssize_t)size);
    return file;
}

// Maps a file that holds a copy, as hugetlbfs needs.
static void map_file(void) {
    REQUIRE(mmap(code, code_size, CODE, MAP_SHARED | MAP_FIXED, file_of(code, code_size), 0) != MAP_FAILED);
}

// Two pages of the allocator, which hold nothing that runs while they are away.
static char *spare_pages(void) {
    void *needed[] = {spare_pages, mmap, munmap, mprotect};
    for (size_t index = 0; index < LENGTH(needed); index++)
        REQUIRE((size_t)(page_of(needed[index]) - page_of(malloc)) >= 2u * getpagesize());
    return page_of(malloc);
}

// Unmaps the code first, as libhugetlbfs does. The copy is then in no mapping.
static void unmap_first(void) {
    char *start = spare_pages();
    size_t size = 2 * getpagesize();
    int file = file_of(start, size);
    REQUIRE(munmap(start, size) == 0);
    REQUIRE(mmap(start, size, CODE, MAP_PRIVATE | MAP_FIXED, file, 0) == start);
}

// Maps empty memory over the allocator's pages and fills it afterwards, as Node.js does.
static void refill(void) {
    char *start = spare_pages();
    size_t size = 2 * getpagesize();
    volatile char *copy = (char *)copy_of_code() + (start - code);
    REQUIRE(mmap(start, size, DATA, ANONYMOUS | MAP_FIXED, -1, 0) == start);
    for (size_t index = 0; index < size; index++)
        start[index] = copy[index];
    REQUIRE(mprotect(start, size, CODE) == 0);
}

static void swap_in_child(void) {
    int status = -1;
    if (!fork())
        swap_in(), free(realloc(calloc(1, 50), 5000)), _exit(0);
    REQUIRE(wait(&status) > 0 && status == 0);
}

static void continued(int signal) { REQUIRE(!signal); }

// Does what only looks like a move, and fails if it is stopped for that.
static void look_alike(void) {
    signal(SIGCONT, continued);
    int file = open(code_file, O_RDONLY);
    size_t size = lseek(file, 0, SEEK_END);
    char *view = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    REQUIRE(mmap(view, size, CODE, MAP_PRIVATE | MAP_FIXED, file, 0) == view && munmap(view, size) == 0);
    char *generated = memset(mmap(NULL, code_size, DATA, ANONYMOUS, -1, 0), 0xcc, code_size);
    REQUIRE(mprotect(generated, code_size, CODE) == 0 && munmap(generated, code_size) == 0);
    REQUIRE(mprotect(page_of(malloc), getpagesize(), CODE) == 0);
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
CHANGE(unmap_first) CHANGE(swap_in_child) CHANGE(look_alike)

SCENARIOS(SCENARIO(swap_in), SCENARIO(swap_under_load), SCENARIO(map_file),
          SCENARIO(refill), SCENARIO(make_writable), SCENARIO(hook), SCENARIO(unmap_first),
          SCENARIO(swap_in_child), SCENARIO(look_alike))
