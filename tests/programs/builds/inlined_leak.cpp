// Leaks in a function that is inlined into main.
#include <cstdio>
#include <memory>

void *volatile kept;

static inline __attribute__((always_inline)) void remember() {
    kept = std::allocator<char>().allocate(70001);  // leaks
}

int main() {
    std::puts("ready");
    std::fflush(stdout);
    std::getchar();
    for (int n = 0; n < 100; n++) remember();  // calls
    std::puts("done");
    std::fflush(stdout);
    while (std::getchar() != EOF) {}
}
