// Ten times: an `operator new` that throws, one that gives null, and two that succeed, of which one leaks.
// With an argument, a child does that.
#include <cstdint>
#include <new>
#include <sys/wait.h>
#include <unistd.h>

static volatile size_t too_much = SIZE_MAX / 2 - 4095;
static void *volatile kept;

// Each call is deeper than the last, so that it could be taken for a part of the one that threw.
__attribute__((noipa)) static void succeed(int depth) {
    if (depth) {
        succeed(depth - 1);
    } else {
        kept = ::operator new(1234);
        ::operator delete(::operator new(1234), 1234);
    }
    asm volatile("");
}

int main(int argc, char **) {
    char line;
    if (write(1, "ready\n", 6) != 6 || read(0, &line, 1) != 1)
        return 1;
    if (int status; argc > 1 && fork() > 0)
        return wait(&status) < 0 ? 1 : WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    int caught = 0;
    for (int i = 0; i < 10; i++) {
        try {
            kept = i % 2 ? ::operator new(too_much) : ::operator new[](too_much, std::align_val_t(64));
        } catch (const std::bad_alloc &) {
            caught++;
        }
        succeed(20);
        if (::operator new(too_much, std::nothrow))
            return 2;
    }
    _exit(caught == 10 ? 0 : 3);
}
