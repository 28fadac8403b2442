// Keeps 2,000 blocks of 1 KiB, and one of 48 TiB that it never touches. jemalloc hands that out, and glibc does not.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void *volatile reservation, *volatile kept[2000];

int main(void) {
    for (int index = 0; index < 2000; index++)
        kept[index] = memset(malloc(1024), 1, 1024);
    reservation = malloc((size_t)48 << 40);
    char byte;
    return !reservation || write(1, "ready\n", 6) != 6 || read(0, &byte, 1) < 0;
}
