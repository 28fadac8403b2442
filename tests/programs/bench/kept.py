"""A large heap: `kept.py dict|list OBJECTS`.

Prints "ready". It answers `heap` with the seconds that guppy takes, and `work` by working until the next line and then
giving the nanoseconds of one operation.
"""

import random
import select
import sys
import time


class Product:
    def __init__(self, number, rest=None):
        self.name = f"product {number}"
        self.rest = rest


def work():
    done, start = 0, time.perf_counter_ns()
    while not select.select([sys.stdin], [], [], 0)[0]:
        for _ in range(1000):
            key = random.randrange(len(cache))
            cache[key] = Product(key)
        done += 1000
    sys.stdin.readline()
    return (time.perf_counter_ns() - start) / max(done, 1)


def ask_guppy():
    import guppy  # type: ignore[import-not-found]

    start = time.perf_counter()
    str(guppy.hpy().heap())
    return time.perf_counter() - start


count = int(sys.argv[2])
cache: dict = {}
head: object = None
if sys.argv[1] == "dict":
    cache = {number: Product(number) for number in range(count // 3)}
else:
    for _ in range(count):
        head = (head,)
print("ready", flush=True)
for line in sys.stdin:
    print("working", flush=True)
    print(work() if line.strip() == "work" else ask_guppy(), flush=True)
