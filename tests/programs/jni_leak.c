// The native method of Leaks.java.
#include <stdlib.h>

__attribute__((noipa)) static void *make_frame(int size) {
    void *frame = malloc(size);
    __asm__ volatile("");
    return frame;
}

long Java_Leaks_decode(void *environment, void *class, int size) {
    (void)environment, (void)class;
    void *frame = make_frame(size);
    __asm__ volatile("");
    return (long)frame;
}
