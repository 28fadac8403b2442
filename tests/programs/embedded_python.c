// Python as a shared library.
int Py_BytesMain(int, char **);

int main(int argc, char **argv) { return Py_BytesMain(argc, argv); }
