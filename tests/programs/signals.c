// Prints the number of each signal that it gets, and exits with 7 when its input has a line or ends.
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static void answer(int number) { dprintf(1, "%d\n", number); }

int main(void) {
    static const int numbers[] = {SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGTERM};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        signal(numbers[i], answer);
    dprintf(1, "ready\n");
    return read(0, &(char){0}, 1) < 0 ? 1 : 7;
}
