"""Keeps buffers from each of Arrow's pools."""

import sys

import pyarrow  # type: ignore[import-not-found]

FILLER = memoryview(bytes(128_000))
kept = []


def remember(size, pool):
    kept.append(pyarrow.allocate_buffer(size, memory_pool=pool))  # leaks
    memoryview(kept[-1]).cast("B")[:] = FILLER[:size]


print("ready", flush=True)
sys.stdin.readline()
for _ in range(100):
    remember(128_000, pyarrow.mimalloc_memory_pool())
    remember(64_000, pyarrow.jemalloc_memory_pool())
print("done", flush=True)
sys.stdin.read()
