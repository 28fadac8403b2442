#!/bin/busybox sh
# shellcheck shell=dash
# The first process of a guest: prepares the machine, runs /job, and leaves its status for the host.

prepare() {
    busybox mkdir -p /dev /etc /host /proc /root /run /share /sys /tmp /var/tmp &&
        busybox mount -t proc proc /proc &&
        busybox --install -s /busybox &&
        mount -t sysfs sysfs /sys &&
        mount -t cgroup2 cgroup2 /sys/fs/cgroup &&
        mount -t devtmpfs devtmpfs /dev &&
        mkdir -p /dev/pts /dev/shm &&
        mount -t devpts devpts /dev/pts &&
        ln -s /proc/self/fd /dev/fd &&
        ln -s fd/0 /dev/stdin && ln -s fd/1 /dev/stdout && ln -s fd/2 /dev/stderr &&
        chmod 755 / && chmod 1777 /tmp /var/tmp /dev/shm &&
        printf '%s\n' root:x:0:0::/root:/bin/sh nobody:x:65534:65534::/:/bin/sh >/etc/passwd &&
        printf '%s\n' root:x:0: nogroup:x:65534: >/etc/group &&
        echo '127.0.0.1 localhost' >/etc/hosts &&
        ip link set lo up || return
    # Programs are linked against mimalloc 2, whose interface mimalloc 3 keeps.
    for library in /usr/lib/*/libmimalloc.so.3; do
        [ ! -e "$library" ] || ln -s "$library" "${library%3}2"
    done
    # A kernel may have any of these built in, and one that is not Debian's has no modules.
    if [ -d "/lib/modules/$(uname -r)" ]; then
        depmod
        for module in virtio_pci virtio_mmio 9pnet_virtio 9p; do modprobe -q "$module"; done
    fi
    share host || return
    if grep -qs share /sys/bus/virtio/devices/*/mount_tag; then
        share share
    fi
}

share() {
    mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 "$1" "/$1"
}

export HOME=/root PATH=/payload:/usr/sbin:/usr/bin:/busybox
if prepare; then
    stty -opost
    echo "Guest: $(uname -mrs)"
    (cd /payload && exec /bin/sh /job </dev/null)
    echo "$? $(cat /proc/sys/kernel/tainted)" >/host/status
fi
# Changing the terminal's settings waits until its output is sent.
stty opost
busybox reboot -f
