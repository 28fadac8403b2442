"""The benchmarks' Python workload: builds, encodes, decodes and sorts records.

It answers each line "run MS" with "done OPERATIONS NANOSECONDS". With the argument "deep", an operation is
one block from malloc, under 30 frames of different functions.
"""

import json
import sys
import time
from collections.abc import Callable

kept: list[bytes] = []


def operation() -> None:
    records = [{"id": n * 1009, "name": f"user{n}", "tags": ["a", str(n)]} for n in range(20)]
    sorted(json.loads(json.dumps(records)), key=lambda record: record["name"])


def records(end: int) -> int:
    operations = 0
    while time.monotonic_ns() < end:
        operation()
        operations += 1
    return operations


def blocks(end: int) -> int:
    operations = 0
    while time.monotonic_ns() < end:
        for _ in range(100):
            bytes(1000)
        operations += 100
    return operations


def under_frames(count: int) -> Callable[[int], int]:
    work: Callable[[int], int] = blocks
    for level in range(count):
        work = eval(compile("lambda end: inner(end)", f"level{level}.py", "eval"), {"inner": work})
    return work


work = under_frames(28) if sys.argv[1:] == ["deep"] else records
print("ready", flush=True)
for line in sys.stdin:
    start = time.monotonic_ns()
    operations = work(start + int(line.split()[1]) * 1_000_000)
    kept.append(bytes(4321))
    print("done", operations, time.monotonic_ns() - start, flush=True)
