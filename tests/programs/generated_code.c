// Allocates from code in anonymous memory, and names that code in a JIT map.
#include "counted.h"

#include <fcntl.h>
#include <sys/mman.h>

// Calls its argument, from a frame with a frame pointer.
__asm__(".pushsection .rodata\n.balign 4\nstub:\n"
#if defined __x86_64__
        "push %rbp\nmov %rsp, %rbp\ncall *%rdi\npop %rbp\nret\n"
#elif defined __aarch64__
        "stp x29, x30, [sp, -16]!\nmov x29, sp\nblr x0\nldp x29, x30, [sp], 16\nret\n"
#endif
        "stub_end:\n.popsection");
extern const char stub[] __attribute__((visibility("hidden"))), stub_end[] __attribute__((visibility("hidden")));

FRAME static void native(void) { COUNT(malloc(64), 64); }

FRAME static void runtime(void) {
    size_t size = stub_end - stub;
    char *code = mmap(NULL, size, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(code != MAP_FAILED);
    memcpy(code, stub, size);
    __builtin___clear_cache(code, code + size);
    for (int i = 0; i < 100; i++)
        ((void (*)(void (*)(void)))code)(native);

    char text[200];
    snprintf(text, sizeof text, "/tmp/perf-%d.map", getpid());
    int map = open(text, O_WRONLY | O_CREAT | O_EXCL, 0644);
    int length = snprintf(text, sizeof text, "%p %zx replaced\n%p %zx JS:*grow app.js:3\n", code, size, code, size);
    REQUIRE(write(map, text, length) == length);
}

SCENARIOS({"jit", runtime})
