// Leaks 10,001 Sessions, frees more, and keeps other objects from each kind of root.
// Prints "ready", then aborts on any line of input and exits at its end.
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

struct Session {
    explicit Session(uint64_t state) : state(state) {}
    virtual ~Session() {}
    uint64_t state;
};

namespace cache {
struct Entry {
    virtual ~Entry() {}
    std::string key = "a key that is too long to be stored inline";
};
std::vector<Entry *> entries;
}  // namespace cache

#define CLASS(name) struct name { virtual ~name() {} long payload[4] = {}; }
CLASS(OnStack);
CLASS(PerThread);
CLASS(InMapping);
CLASS(Element);
thread_local PerThread *volatile per_thread;
Element *volatile elements;
void *volatile large[2];
void *volatile sink;
pthread_barrier_t started;

// Enough to fill the tcache and reach a fast bin. Their size is one that nothing else has.
constexpr size_t FREED_SIZE = 13 * sizeof(void *);

__attribute__((noinline)) void free_some() {
    void *blocks[50];
    Session *sessions[50];
    for (auto &block : blocks) sink = block = calloc(1, FREED_SIZE);
    for (auto &session : sessions) sink = session = new Session(0);
    for (auto block : blocks) free(block);
    for (auto session : sessions) delete session;
    sink = nullptr;
}

__attribute__((noinline)) void leak(int count) {
    for (int i = 0; i < count; i++) sink = new Session(15);
    sink = nullptr;
}

void *work(void *) {
    per_thread = new PerThread;
    leak(1000);
    free_some();
    pthread_barrier_wait(&started);
    for (;;) pause();
}

int main() {
    pthread_barrier_init(&started, nullptr, 3);
    pthread_t thread;
    for (int i = 0; i < 2; i++) pthread_create(&thread, nullptr, work, nullptr);
    pthread_barrier_wait(&started);

    leak(8001);
    cache::entries.reserve(300);
    for (int i = 0; i < 300; i++) cache::entries.push_back(new cache::Entry);
    OnStack *volatile on_stack = new OnStack;
    void *mapping = mmap(nullptr, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    static_cast<InMapping *volatile *>(mapping)[9999] = new InMapping;
    elements = new Element[9];
    large[0] = malloc(1 << 20);
    large[1] = aligned_alloc(1 << 16, 1 << 20);
    free_some();

    if (write(1, "ready\n", 6) != 6) return 1;
    char line;
    if (read(0, &line, 1) > 0) abort();
    _exit(on_stack == nullptr);
}
