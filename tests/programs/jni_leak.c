// The native method of Leaks.java.
#include <stdlib.h>

__attribute__((noipa)) static void make_frame(int size, int leak) {
    void *frame = malloc(size);
    if (!leak)
        free(frame);
}

void Java_Leaks_decode(void *environment, void *class, int size, unsigned char leak) {
    (void)environment, (void)class;
    make_frame(size, leak);
    __asm__ volatile("");
}
