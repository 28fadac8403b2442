"""Allocates in each way that Python code can run, and is the witness for its own frames.

It says "ready", waits for a line, plays the scenario that its argument names, prints its counts as JSON, and
waits for the end of its input. Each site has a size of its own, by which a test finds it.
"""

import asyncio
import ctypes
import json
import os
import sys
import threading
import traceback
from typing import Any

kept: list[Any] = []
counts: dict[int, dict[str, Any]] = {}
libc = ctypes.CDLL(None)
HEADER = sys.getsizeof(b"")


def noted(size):
    """Notes the stack of the line that is about to allocate so many bytes."""
    stack = [it for it in reversed(traceback.extract_stack()) if it.name not in ("noted", "length")]
    frames = [[it.name, it.filename, it.lineno] for it in stack]
    entry = counts.setdefault(size, {"count": 0, "frames": frames})
    assert entry["frames"] == frames
    entry["count"] += 1
    return size


def length(size):
    return noted(size) - HEADER


def two_lines():
    for _ in range(30):
        kept.append(bytes(length(70_001)))
        kept.append(bytes(length(70_002)))
    kept.append(
        [
            None,
            bytes(length(70_003)),
        ]
    )


def produce():
    for _ in range(5):
        yield bytes(length(70_004))


def delegate():
    yield from produce()


async def handle():
    await asyncio.sleep(0)
    kept.append(bytes(length(70_005)))


async def serve():
    await asyncio.gather(*[handle() for _ in range(5)])


def in_thread():
    kept.append(bytes(length(70_006)))


class Record:
    def __init__(self):
        self.größe = self.größe_holen()

    def größe_holen(self):
        return bytes(length(70_007))


def compare(_left, _right):
    return keep(bytes(length(70_008)))


def keep(block):
    kept.append(block)
    return 0


def called_back():
    numbers = (ctypes.c_int * 2)()
    libc.qsort(numbers, 2, 4, ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(compare))
    kept.append(sorted([1], key=lambda _: keep(bytes(length(70_009)))))


def without_the_gil():
    for _ in range(5):
        libc.malloc(noted(70_010))


def short_lived():
    """Each function takes the addresses of the one before."""
    for number in range(100, 160):
        body = "\n" * (number % 7) + "  kept.append(bytes(length(size)))"
        source = f"def f{number}(size):\n{body}\nf{number}({71_000 + number})"
        scope = {"kept": kept, "length": length}
        exec(compile(source, f"<made {number}>", "exec"), scope)
        scope.clear()


def long_module():
    source = "x = [kept, 1 + len(kept)]\n" * 4000 + "x[0].append(bytes(length(70_011)))"
    kept.append(compile(source, "<long>", "exec"))
    exec(kept[-1])


def descend(depth):
    if depth:
        return list(map(descend, [depth - 1]))
    kept.append(bytes(length(70_012)))


def everything():
    two_lines()
    kept.extend(delegate())
    asyncio.run(serve())
    threads = [threading.Thread(target=in_thread) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    kept.append(Record())
    called_back()
    without_the_gil()
    short_lived()
    long_module()
    descend(40)


def forked():
    if os.fork():
        os.wait()
        os._exit(0)
    two_lines()


def small_objects():
    cache = {}
    for number in range(400_000):
        cache[number % 2 * number] = bytes(400 - HEADER)
        passing = [bytes(300), str(number), bytes(3000)]
        passing += passing * 9
    noted(400)
    kept.append(cache)
    counts[400].update(count=len(cache))


print("ready", flush=True)
sys.stdin.readline()
globals()[sys.argv[1]]()
print(json.dumps(counts), flush=True)
sys.stdin.read()
