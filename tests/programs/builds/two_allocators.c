// Has a mimalloc and a jemalloc beside glibc's malloc, as Arrow's library does, and uses mostly the first.
#include <stdio.h>
#include <string.h>

void *mi_malloc_aligned(size_t size, size_t alignment);
void *_rjem_mallocx(size_t size, int flags);

void *volatile kept;

// As a library it is the whole program, too.
int main(void) {
    puts("ready");
    fflush(stdout);
    getchar();
    for (int n = 0; n < 100; n++) {
        kept = memset(mi_malloc_aligned(128000, 64), 1, 128000);
        kept = _rjem_mallocx(640, 0);
    }
    puts("done");
    fflush(stdout);
    while (getchar() != EOF) {}
}
