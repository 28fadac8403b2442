// Says "ready", then repeats each line of its input. It is valid C and C++.
#include <stdio.h>

#ifndef GREETING
#define GREETING "ready"
#endif

int main(void) {
    char line[256];
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts(GREETING);
    while (fgets(line, sizeof line, stdin))
        fputs(line, stdout);
    return 0;
}
