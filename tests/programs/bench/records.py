"""The benchmarks' Python workload: builds, encodes, decodes and sorts records.

It answers each line "run MS" with "done OPERATIONS NANOSECONDS".
"""

import json
import sys
import time

kept: list[bytes] = []


def operation() -> None:
    records = [{"id": n * 1009, "name": f"user{n}", "tags": ["a", str(n)]} for n in range(20)]
    sorted(json.loads(json.dumps(records)), key=lambda record: record["name"])


print("ready", flush=True)
for line in sys.stdin:
    start = time.monotonic_ns()
    end = start + int(line.split()[1]) * 1_000_000
    operations = 0
    while time.monotonic_ns() < end:
        operation()
        operations += 1
    kept.append(bytes(4321))
    print("done", operations, time.monotonic_ns() - start, flush=True)
