"""One thread keeps large objects, and another small ones."""

import threading
import time

large: list[bytes] = []
small: list[bytes] = []


def keep_large() -> None:
    while True:
        large.append(b"x" * (len(large) % 7 + 100_000))
        time.sleep(0.01)


def keep_small() -> None:
    while True:
        for size in range(100, 120):
            small.append(b"x" * size)
        time.sleep(0.01)


threading.Thread(target=keep_large, daemon=True).start()
print("ready", flush=True)
keep_small()
