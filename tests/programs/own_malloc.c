// A library whose malloc goes straight to glibc's, past any that is preloaded after it.
#include <stddef.h>

void *__libc_malloc(size_t);
void __libc_free(void *);

void *malloc(size_t size) { return __libc_malloc(size); }
void free(void *block) { __libc_free(block); }
