// Makes a cgroup grow in each way that the arguments name, once for every line of input, and prints "done".
// The first argument is a directory on a disk, and the second one in tmpfs.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MIB = 1 << 20, STEP = 24 };

static const char *disk, *tmpfs;
static char data[64 << 10];
static char *buffers;
static int round_number;
void *kept[1 << 15];

static int must(long result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}

static int fill(int fd, long bytes) {
    for (; bytes > 0; bytes -= sizeof data) must(write(fd, data, bytes < (long)sizeof data ? bytes : (long)sizeof data), "write");
    return fd;
}

static char *path(const char *directory, const char *name, int number) {
    static char text[4096];
    snprintf(text, sizeof text, number < 0 ? "%s/%s" : "%s/%s-%d", directory, name, number);
    return text;
}

static int create(const char *name) { return must(open(name, O_WRONLY | O_CREAT | O_APPEND, 0644), name); }

static void many(const char *directory, int count, long each) {
    for (int i = 0; i < count; i++) close(fill(create(path(directory, "part", round_number * count + i)), each));
}

static void *waits(void *unused) {
    prctl(PR_SET_NAME, "poller-7");
    pause();
    return unused;
}

// Sends until the queues are full, or a quarter of a MiB.
static void flood(int fd) {
    for (int i = 0; i < 4 && send(fd, data, sizeof data, MSG_DONTWAIT) > 0; i++) {}
}

static void connections(int count, int hangs_up) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int listener = must(socket(AF_INET, SOCK_STREAM, 0), "socket");
    must(bind(listener, (void *)&address, length) | listen(listener, 8), "listen");
    getsockname(listener, (void *)&address, &length);
    for (int i = 0; i < count; i++) {
        int client = must(socket(AF_INET, SOCK_STREAM, 0), "socket");
        must(connect(client, (void *)&address, length), "connect");
        must(accept(listener, NULL, NULL), "accept");
        hangs_up ? (void)close(client) : flood(client);
    }
}

__attribute__((noinline)) static void remember(int mebibytes) {
    static int used;
    for (int i = 0; i < mebibytes * 16; i++) kept[used++] = memset(malloc(sizeof data), 1, sizeof data);
}

static void workers(int count) {
    int ends[2];
    must(pipe(ends), "pipe");
    for (int i = 0; i < count; i++) {
        if (must(fork(), "fork") == 0) {
            prctl(PR_SET_PDEATHSIG, 9);
            prctl(PR_SET_NAME, "worker");
            remember(2);
            fill(ends[1], 1);
            pause();
        }
        must(read(ends[0], data, 1), "read");
    }
}

static void grow(const char *way) {
    int ends[2];
    pthread_t thread;
#define WAY(name) if (!strcmp(way, name))
    WAY("heap") remember(STEP / 2);
    WAY("log") fill(create(path(disk, "app.log", -1)), STEP * MIB);
    WAY("closed") many(disk, STEP * 16, sizeof data);
    WAY("shm") close(fill(create(path(tmpfs, "blob", -1)), STEP * MIB));
    WAY("sessions") many(tmpfs, STEP * 256, 4096);
    WAY("memfd") fill(must(memfd_create("frames", 0), "memfd"), STEP * MIB);
    WAY("deleted") {
        fill(create(path(tmpfs, "scratch", -1)), STEP * MIB);
        unlink(path(tmpfs, "scratch", -1));
    }
    WAY("buffers") {
        if (must(fork(), "fork") == 0) memset(buffers, 1, STEP * MIB), _exit(0);
        wait(NULL);
    }
    WAY("tcp") connections(100, 0);
    WAY("close_wait") connections(1500, 1);
    WAY("unix") for (int i = 0; i < 100; i++) flood((must(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), "pair"), ends[0]));
    WAY("pipes") for (int i = 0; i < STEP * 16; i++) fill((must(pipe(ends), "pipe"), ends[1]), sizeof data);
    WAY("lookups") for (int i = 0; i < 60000; i++) (void)!access(path(disk, "absent", round_number * 60000 + i), F_OK);
    WAY("tables") {
        // A read maps the zero page, so only the tables take memory.
        long page = sysconf(_SC_PAGESIZE), stride = page / 8 * page, count = STEP * MIB / page;
        volatile char *area = mmap(NULL, count * stride, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        must(madvise((void *)area, count * stride, MADV_NOHUGEPAGE), "madvise");
        for (long i = 0; i < count; i++) (void)area[i * stride];
    }
    WAY("workers") workers(12);
    WAY("zombies") for (int i = 0; i < 40; i++) if (must(fork(), "fork") == 0) _exit(0);
    WAY("crowd") for (int i = 0; i < 1000; i++) if (must(fork(), "fork") == 0) prctl(PR_SET_PDEATHSIG, 9), pause();
    WAY("idle_sockets") for (int i = 0; i < 50000; i++) must(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), "pair");
    WAY("million") for (int i = 0; i < 1000000; i++) close(fill(create(path(tmpfs, "part", i)), i % 3 == 0));
    WAY("threads") for (int i = 0; i < 300; i++) pthread_create(&thread, NULL, waits, NULL);
}

int main(int count, char **words) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){1 << 18, 1 << 18})) setrlimit(RLIMIT_NOFILE, &files);
    disk = words[1], tmpfs = words[2];
    memset(data, 1, sizeof data);
    buffers = mmap(NULL, STEP * MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    buffers[0] = 1;
    if (count > 3 && !strcmp(words[3], "workers")) workers(4);
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    for (char line[16]; fgets(line, sizeof line, stdin); round_number++) {
        for (int i = 3; i < count; i++) grow(words[i]);
        puts("done");
    }
}
