// Threads repeat one fixed job until the input ends, and abort if a result ever differs. The job does what
// a misplaced probe would break: it checks contents and errno, and throws through `operator new`.
// Each line of input is answered once every thread has done the job again. The exit status is 42.
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <thread>
#include <unistd.h>
#include <vector>

static volatile size_t too_much = SIZE_MAX / 2;

static uint64_t job() {
    uint64_t digest = 0;
    for (size_t size = 1; size < 3000; size += 97) {
        auto *bytes = static_cast<unsigned char *>(calloc(size, 1));
        digest = digest * 31 + bytes[size - 1];
        memset(bytes, size, size);
        bytes = static_cast<unsigned char *>(realloc(bytes, size * 2));
        void *aligned = nullptr, *plain = malloc(size);
        digest += posix_memalign(&aligned, 128, size) + reinterpret_cast<uintptr_t>(aligned) % 128;
        digest = digest * 31 + bytes[0] + bytes[size - 1];
        free(bytes), free(aligned), free(plain), free(nullptr);
    }
    errno = 0;
    digest += !malloc(too_much) && errno == ENOMEM;
    try {
        operator delete(operator new(too_much));
    } catch (const std::bad_alloc &) {
        digest *= 7;
    }
    return digest;
}

int main() {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    const uint64_t expected = job();
    std::atomic<bool> stop{};
    std::atomic<long> rounds[3]{};
    std::vector<std::thread> threads;
    for (auto &count : rounds)
        threads.emplace_back([&] {
            for (; !stop; count++) {
                if (job() != expected)
                    abort();
                usleep(200);
            }
        });
    puts("ready");
    for (char c; read(0, &c, 1) == 1; puts("worked"))
        for (auto &count : rounds)
            for (long goal = count + 2; count < goal;)
                usleep(1000);
    stop = true;
    for (auto &thread : threads)
        thread.join();
    printf("digest %jx\n", static_cast<uintmax_t>(expected));
    return 42;
}
