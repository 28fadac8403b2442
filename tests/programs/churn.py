"""Three large holders, whose contents change at full speed.

Prints each one's bytes by `sys.getsizeof` as JSON, and runs until its input ends. Their sizes stay the same.
"""

import collections
import json
import os
import random
import sys
import threading


class Entry:
    __slots__ = ("rest", "body")

    def __init__(self, rest, size):
        self.rest = rest
        self.body = bytes(size) + b"."


def size_of(entry):
    return sys.getsizeof(entry) + sys.getsizeof(entry.body)


def end_with_input():
    sys.stdin.read()
    os._exit(0)


COUNT = 200_000
cache = {1000 + key: Entry(None, 200) for key in range(COUNT)}
queue = collections.deque(Entry(None, 120) for _ in range(COUNT))
head = None
for _ in range(COUNT):
    head = Entry(head, 60)
assert head
# The table grows once, to make room for deleted entries.
for key in list(cache) * 2:
    cache[key] = cache.pop(key)
truth = {
    "cache": sys.getsizeof(cache) + sum(sys.getsizeof(key) + size_of(entry) for key, entry in cache.items()),
    "queue": sys.getsizeof(queue) + sum(map(size_of, queue)),
    "head": COUNT * size_of(head),
}
threading.Thread(target=end_with_input).start()
print(json.dumps(truth), flush=True)
while True:
    key = 1000 + random.randrange(COUNT)
    del cache[key]
    cache[key] = Entry(None, 200)
    queue.popleft()
    queue.append(Entry(None, 120))
    # The way to the old entries leads through new ones.
    head = Entry(Entry(head.rest.rest, 60), 60)
    scratch = [Entry(None, size) for size in (60, 120, 200)]
