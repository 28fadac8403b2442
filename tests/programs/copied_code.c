// Puts a copy of its code in the place of the original, as a loader of huge pages does.
//
// The scenario names the way. With an `amount` the move comes before "ready". Built as a library,
// it moves that library.
#include "counted.h"

#include <link.h>
#include <sys/mman.h>

// Runs from a page of its own while the code is away: replace(start, size, flags, fd, saved).
__asm__(".pushsection .rodata\n.balign 4\nreplace:\n"
#if defined __x86_64__
        "push %r8\nmov %rdx, %r10\nmov %rcx, %r8\nxor %r9d, %r9d\nmov $7, %edx\nmov $9, %eax\nsyscall\n"
        "mov %rsi, %rcx\npop %rsi\nrep movsb\nret\n"
        "stub:\npush %rbp\nmov %rsp, %rbp\ncall *%rdi\npop %rbp\nret\n"
#elif defined __aarch64__
        "mov x9, x4\nmov x4, x3\nmov x3, x2\nmov x2, 7\nmov x5, 0\nmov x8, 222\nsvc 0\n"
        "1: ldr x2, [x9], 8\nstr x2, [x0]\ndc cvau, x0\ndsb ish\nic ivau, x0\nadd x0, x0, 8\n"
        "subs x1, x1, 8\nb.ne 1b\ndsb ish\nisb\nret\n"
        "stub:\nstp x29, x30, [sp, -16]!\nmov x29, sp\nblr x0\nldp x29, x30, [sp], 16\nret\n"
#endif
        "stub_end:\n.popsection\n"
        ".pushsection .text\n.balign 4096\n.type unused, %function\nunused: .fill 4096, 1, 0x55\n"
        ".size unused, 4096\n.popsection");
#define HIDDEN __attribute__((visibility("hidden")))
extern char replace[] HIDDEN, stub[] HIDDEN, stub_end[] HIDDEN, unused[] HIDDEN;

static char *start;
static size_t size;

static int find_code(struct dl_phdr_info *file, size_t, void *) {
    for (const ElfW(Phdr) *segment = file->dlpi_phdr; segment < file->dlpi_phdr + file->dlpi_phnum; segment++) {
        uintptr_t first = file->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_LOAD && (uintptr_t)find_code - first < segment->p_memsz) {
            start = (char *)(first & -4096);
            size = (first % 4096 + segment->p_memsz + 4095) & -4096;
        }
    }
    return 0;
}

static char *code_from(char *at, const char *from, size_t length) {
    at = mmap(at, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
    REQUIRE(at != MAP_FAILED);
    memcpy(at, from, length);
    __builtin___clear_cache(at, at + length);
    REQUIRE(mprotect(at, length, PROT_READ | PROT_EXEC) == 0);
    return at;
}

static void by_remapping(void) {
    REQUIRE(mremap(code_from(NULL, start, size), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) == start);
}

static void refill(long flags, long fd) {
    void (*away)(char *, size_t, long, long, char *) = (void *)code_from(NULL, replace, stub - replace);
    away(start, size, flags | MAP_FIXED, fd, code_from(NULL, start, size));
}

static void by_refilling(void) { refill(MAP_PRIVATE | MAP_ANONYMOUS, -1); }

static void through_a_file(void) {
    int fd = memfd_create("code", 0);
    REQUIRE(ftruncate(fd, size) == 0);
    refill(MAP_SHARED, fd);
    close(fd);
}

FRAME static void leaf(void) { COUNT(malloc(10), 10); }

FRAME static void work(void (*move)(void)) {
    if (!amount)
        move();
    for (int i = 0; i < 200; i++)
        leaf();
}

#define WAY(move)                                \
    static void move##_work(void) { work(move); } \
    static void move##_prepare(void) {           \
        dl_iterate_phdr(find_code, NULL);        \
        if (amount)                              \
            move();                              \
    }
WAY(by_remapping)
WAY(by_refilling)
WAY(through_a_file)

// Code that is no copy, in the place of the function `unused`.
static void generate(void) { code_from(unused, stub, stub_end - stub); }

static void generate_early(void) {
    if (amount)
        generate();
}

static void run_generated(void) {
    if (!amount)
        generate();
    ((void (*)(void (*)(void)))unused)(leaf);
}

SCENARIOS({"remap", by_remapping_work, by_remapping_prepare}, {"refill", by_refilling_work, by_refilling_prepare},
          {"memfd", through_a_file_work, through_a_file_prepare}, {"generated", run_generated, generate_early})
