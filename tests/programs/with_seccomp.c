// with_seccomp no-bpf|no-probe-calls|no-memfd|kill-memfd|kill-gettid PROGRAM [ARGS]: runs the program under a system call filter.
//
// `no-bpf` makes the kernel look as if it had no BPF. `no-probe-calls` kills the process at the calls by
// which x86_64 enters and leaves probes, as the filter of a container that does not know them might.
// The rest refuse `memfd_create` or `gettid`, with an error or by killing.
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { URETPROBE = 335, UPROBE = 336 };

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    int call = !strcmp(argv[1], "no-bpf") ? SYS_bpf : strstr(argv[1], "memfd") ? SYS_memfd_create : 0;
    call = strstr(argv[1], "gettid") ? SYS_gettid : call;
    int kills = !call || strstr(argv[1], "kill-");
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call ?: URETPROBE, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call ?: UPROBE, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, kills ? SECCOMP_RET_KILL_PROCESS : SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0)
        execv(argv[2], argv + 2);
    perror("with_seccomp");
    return 70;
}
