/* Destroys one heap and deletes another, whose blocks live on. With an argument it forgets those. */
#include <mimalloc.h>
#include <stdio.h>

static void *volatile kept[10];

__attribute__((noinline)) static void fill(mi_heap_t *heap, size_t size) {
    for (int i = 0; i < 10; i++) kept[i] = mi_heap_malloc(heap, size);
}

int main(int count, char **words) {
    mi_heap_t *deleted = mi_heap_new();
    fill(deleted, 300);
    mi_heap_delete(deleted);
    void *volatile survivors[10];
    for (int i = 0; i < 10; i++) survivors[i] = kept[i];
    for (int round = 0; round < 2; round++) {
        mi_heap_t *destroyed = mi_heap_new();
        fill(destroyed, 500);
        mi_free(kept[0]);
        mi_heap_destroy(destroyed);
    }
    for (int i = 0; i < 10; i++) kept[i] = count > 1 ? NULL : survivors[i];
    return puts(words[0]) < 0;
}
