// Keeps memory in each container and kind of variable. Prints each variable's usable bytes as JSON, and waits for its
// input to end. With `churn` it replaces their contents at full speed meanwhile, and their sizes stay the same.

#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

static std::atomic<long> in_use;

void *operator new(size_t size) {
    void *block = malloc(size);
    in_use.fetch_add(malloc_usable_size(block), std::memory_order_relaxed);
    return block;
}

void operator delete(void *block) noexcept {
    in_use.fetch_sub(malloc_usable_size(block), std::memory_order_relaxed);
    free(block);
}

void operator delete(void *block, size_t) noexcept { operator delete(block); }

struct Server;

struct Session {
    Server *server;
    std::string token;
    explicit Session(size_t size);
};

struct Plugin {
    virtual ~Plugin() = default;
};

struct Recorder : Plugin {
    std::vector<std::string> lines;
};

struct Link {
    Link *next;
    char body[200];
};

struct Worker {
    int number;
    std::deque<Session> backlog;
};

struct Server {
    Session *latest;
    std::vector<std::weak_ptr<Session>> observers;
    std::unordered_map<long, Session> sessions;
    std::map<long, std::unique_ptr<Session>> by_age;
    std::list<Session> closed;
    std::vector<std::shared_ptr<Session>> shared;
    std::unique_ptr<Plugin> plugin;
    std::vector<Worker> workers;
};

Server g_server;
Link *g_head;
thread_local std::vector<Session> scratch;

Session::Session(size_t size) : server(&g_server), token(size, 'x') {}

static std::vector<Session> &registry() {
    static std::vector<Session> instances;
    return instances;
}

template <class Fill> static void measure(const char *path, Fill fill, long count) {
    long before = in_use;
    for (long number = 0; number < count; number++) fill(number);
    printf("\"%s\": %ld, ", path, in_use - before);
}

[[noreturn]] static void churn(long count) {
    for (std::minstd_rand random;;) {
        long key = random() % count;
        g_server.sessions.erase(key);
        g_server.latest = &g_server.sessions.emplace(key, 1200).first->second;
        g_server.by_age.erase(key);
        g_server.by_age.emplace(key, std::make_unique<Session>(900));
        Link *old = g_head;
        g_head = new Link{old->next, {}};
        delete old;
        std::string passing(random() % 2000, 'y');
    }
}

int main(int count_of_arguments, char **arguments) {
    bool churns = count_of_arguments > 1 && !strcmp(arguments[1], "churn");
    long count = churns ? 50000 : 3000, others = churns ? 1000 : count;
    std::vector<Session> pending;
    printf("{");
    measure("g_server.sessions", [](long key) { g_server.sessions.emplace(key, 1200); }, count);
    measure("g_server.by_age", [](long key) { g_server.by_age.emplace(key, std::make_unique<Session>(900)); }, count);
    measure("g_head", [](long) { g_head = new Link{g_head, {}}; }, count * 3);
    measure("g_server.closed", [](long) { g_server.closed.emplace_back(500); }, others);
    measure("g_server.shared", [](long) { g_server.shared.push_back(std::make_shared<Session>(400)); }, others);
    auto *recorder = new Recorder;
    g_server.plugin.reset(recorder);
    measure("g_server.plugin->lines", [=](long) { recorder->lines.emplace_back(350, 'x'); }, others);
    g_server.workers.resize(3);
    measure("g_server.workers[…].backlog", [](long) { g_server.workers[1].backlog.emplace_back(300); }, others);
    measure("registry::instances", [](long) { registry().emplace_back(250); }, others);
    measure("scratch", [](long) { scratch.emplace_back(200); }, others);
    measure("main::pending", [&](long) { pending.emplace_back(150); }, others);
    g_server.observers.assign(g_server.shared.begin(), g_server.shared.end());
    g_server.latest = &g_server.sessions.at(7);
    printf("\"\": 0}\n");
    fflush(stdout);
    if (churns) std::thread(churn, count).detach();
    for (char byte; read(0, &byte, 1) > 0;) {}
    _exit(pending.empty());
}
