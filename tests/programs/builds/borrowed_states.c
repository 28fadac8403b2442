// Runs Python in a second interpreter as uWSGI does: the main thread makes the state that a worker then takes up.
#include <pthread.h>
#include <stddef.h>

void *Py_NewInterpreter(void);
void *PyThreadState_Get(void);
void *PyThreadState_GetInterpreter(void *state);
void *PyThreadState_New(void *interpreter);
void *PyThreadState_Swap(void *state);
void PyEval_RestoreThread(void *state);
void *PyEval_SaveThread(void);
int PyRun_SimpleStringFlags(const char *code, void *flags);

static const char *workers_code;

static void *work(void *state) {
    PyEval_RestoreThread(state);
    PyRun_SimpleStringFlags(workers_code, NULL);
    PyEval_SaveThread();
    return NULL;
}

void start_worker(const char *code) {
    void *own = PyThreadState_Get();
    void *state = PyThreadState_New(PyThreadState_GetInterpreter(Py_NewInterpreter()));
    PyThreadState_Swap(own);
    workers_code = code;
    pthread_t worker;
    pthread_create(&worker, NULL, work, state);
}
