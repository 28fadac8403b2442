#!/bin/bash
# Remakes the samples beside this script: kernel cores of tests/programs/sessions.cpp on other machines,
# with the executables that they came from. Needs `cargo xtask setup guest`.
set -euo pipefail
cd "$(dirname "$0")/../../.."
share=$(mktemp -d)
trap 'rm -r "$share"' EXIT

for pair in aarch64:aarch64-linux-gnu armhf:arm-linux-gnueabihf; do
    machine=${pair%:*}
    "${pair#*:}-g++" -O2 -pthread tests/programs/sessions.cpp -o "$share/sessions"
    cargo xtask guest run --no-heaptrace --arch "$machine" --debian trixie --share "$share" -- sh -c '
        cd /tmp && cp /share/sessions . && ulimit -c unlimited && ulimit -s 512
        echo abort | env -i ./sessions
        cp core* /share/core'
    zstd -19 -qf "$share/core" -o "tests/samples/cores/$machine.core.zst"
    zstd -19 -qf "$share/sessions" -o "tests/samples/cores/$machine.exe.zst"
done
chmod 644 tests/samples/cores/*.zst
