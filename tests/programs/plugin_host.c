// For each line "PATH<tab>FUNCTION<tab>SIZE": closes the last library, opens this one, and has it leak
// SIZE bytes 50 times. It answers "called ADDRESS LINE". An empty line only closes.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((noipa)) static void use_plugin(int (*leak)(int), int size) {
    int line = 0;
    for (volatile int i = 0; i < 50; i++)
        line = leak(size);
    printf("called %p %d\n", (void *)leak, line);
}

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    void *library = NULL;
    for (char line[4096]; fgets(line, sizeof line, stdin);) {
        if (library)
            dlclose(library);
        library = NULL;
        char *path = strtok(line, "\t\n"), *function = strtok(NULL, "\t"), *size = strtok(NULL, "\n");
        if (!path)
            puts("closed");
        else if ((library = dlopen(path, RTLD_NOW)))
            use_plugin(dlsym(library, function), atoi(size));
        else
            return puts(dlerror()), 1;
    }
}
