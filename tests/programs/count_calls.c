// Preloaded, it counts the blocks that each process gets, and their bytes: two words at the pid's place
// in the file $CALL_COUNTS. It has no `free`, so heaptrace probes the real allocator behind it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define MOST_PIDS (1 << 22)
#define REAL(name) ({ static typeof(name) *real; real ?: (real = dlsym(RTLD_NEXT, #name)); })

static void *count(void *block, size_t size) {
    static struct { _Atomic uint64_t blocks, bytes; } *counts;
    if (!counts) {
        int file = open(getenv("CALL_COUNTS"), O_RDWR);
        if (ftruncate(file, MOST_PIDS * sizeof *counts))
            abort();
        counts = mmap(NULL, MOST_PIDS * sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
    }
    if (block) {
        counts[getpid()].blocks++;
        counts[getpid()].bytes += size;
    }
    return block;
}

void *malloc(size_t size) { return count(REAL(malloc)(size), size); }
void *calloc(size_t items, size_t size) { return count(REAL(calloc)(items, size), items * size); }
void *realloc(void *block, size_t size) { return count(REAL(realloc)(block, size), size); }
void *memalign(size_t alignment, size_t size) { return count(REAL(memalign)(alignment, size), size); }
void *aligned_alloc(size_t alignment, size_t size) { return count(REAL(aligned_alloc)(alignment, size), size); }

int posix_memalign(void **block, size_t alignment, size_t size) {
    int error = REAL(posix_memalign)(block, alignment, size);
    count(error ? NULL : *block, size);
    return error;
}
