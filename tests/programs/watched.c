// Allocates on request, for the live views. Each line of input is a command, which it repeats when done.
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#define KEEP(count, size)                                                                          \
    for (int i = 0; i < (count); i++)                                                              \
    sink = malloc(size)

static void *volatile sink;

static void keep_large(void) { KEEP(4, 1 << 20); }

static void keep_small(void) { KEEP(1000, 100); }

static void churn(void) {
    for (int i = 0; i < 2000; i++)
        free(sink = malloc(10));
}

// A test overwrites this name in the built file.
static void placeholder_for_a_hostile_name(void) { KEEP(1, 777); }

// 256 callers, each with a function of its own.
#define PASTE(a, b) a##b
#define ONE(n)                                                                                     \
    __attribute__((section("callers"), used)) static void (*PASTE(entry_, n))(void);               \
    static void PASTE(caller_, n)(void) { KEEP(1, 8); }                                            \
    static void (*PASTE(entry_, n))(void) = PASTE(caller_, n);
#define NEXT ONE_OF(__COUNTER__)
#define ONE_OF(n) ONE(n)
#define X4() NEXT NEXT NEXT NEXT
#define X16() X4() X4() X4() X4()
#define X64() X16() X16() X16() X16()
X64() X64() X64() X64()
extern void (*__start_callers[])(void), (*__stop_callers[])(void);

int main(int argc, char **argv) {
    char line[2];
    if (argc > 1)
        prctl(PR_SET_NAME, argv[1]);
    write(1, "ready\n", 6);
    while (read(0, line, 2) == 2) {
        if (line[0] == 'a') {
            keep_large();
            keep_small();
            churn();
        } else if (line[0] == 'h') {
            placeholder_for_a_hostile_name();
        } else if (line[0] == 'm') {
            for (void (**caller)(void) = __start_callers; caller < __stop_callers; caller++)
                (*caller)();
        }
        write(1, line, 2);
    }
    return 0;
}
