// Makes 2,000 objects of 4,000 bytes with `new`, and deletes half of them.
//
// The operators are the C++ library's, or its own. Those take memory from a mapping (-DMAPPED), from malloc
// (-DHEADER=BYTES, which go before each block), or from either by the size (-DMAPPED and -DHEADER).
// With -DSCRATCH they also use malloc for themselves.
#include <cstdlib>
#include <cstring>
#include <new>
#include <sys/mman.h>
#include <unistd.h>

#define FRAME __attribute__((noipa))

#ifdef MAPPED
static const size_t SPACE = 64 << 20;
static char *space;
static size_t used;

FRAME static void *from_mapping(size_t size) {
    if (!space)
        space = (char *)mmap(nullptr, SPACE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (size > SPACE - used)
        return nullptr;
    used += (size + 15) & ~15ul;
    return space + SPACE - used;
}
#endif

#if defined MAPPED || defined HEADER
static void *take(size_t size) {
#ifdef SCRATCH
    void *volatile scratch = malloc(8);
    free(scratch);
#endif
#ifdef MAPPED
#ifdef HEADER
    if (size < 5000)
#endif
        return from_mapping(size);
#endif
#ifdef HEADER
    char *block = (char *)malloc(size + HEADER);
    return block ? block + HEADER : nullptr;
#endif
}

FRAME void *operator new(size_t size) {
    for (;;) {
        if (void *block = take(size))
            return block;
        std::new_handler handler = std::get_new_handler();
        if (!handler)
            throw std::bad_alloc();
        handler();
    }
}

FRAME void operator delete([[maybe_unused]] void *block) noexcept {
#ifndef MAPPED
    if (block)
        free((char *)block - HEADER);
#endif
}

FRAME void operator delete(void *block, size_t) noexcept { operator delete(block); }
#endif

struct Object {
    char bytes[4000];
};

FRAME static void *use(void *block) { return memset(block, 1, sizeof(Object)); }

FRAME static void work() {
    for (int i = 0; i < 500; i++) {
        use(new Object);
        use(new (std::nothrow) Object);
        delete (Object *)use(new Object);
        delete[] (Object *)use(new Object[1]);
    }
}

int main() {
    char line;
    if (write(1, "ready\n", 6) != 6 || read(0, &line, 1) != 1)
        return 1;
    work();
    _exit(write(1, "done\n", 5) != 5 || read(0, &line, 1) < 0);
}
