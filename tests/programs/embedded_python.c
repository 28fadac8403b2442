// Python as a shared library.
int Py_BytesMain(int, char **);

#ifdef COPIED
// Naming a variable of the library makes the loader copy it into the program.
extern char COPIED[];
#endif

int main(int argc, char **argv) {
#ifdef COPIED
    (void)*(volatile char *)COPIED;
#endif
    return Py_BytesMain(argc, argv);
}
