"""Allocates in a worker whose state the main thread made, and in the main thread while that worker waits."""

import ctypes
import os
import sys

orders, results = os.pipe(), os.pipe()
WORKER = f"""import os
def in_worker(size):
    os.write({results[1]}, b'.')
    os.read({orders[0]}, 1)
    kept = bytes(size)
    os.write({results[1]}, b'.')
    os.read({orders[0]}, 1)
in_worker(70_000)""".encode()


def in_main(size):
    return bytes(size)


ctypes.PyDLL(sys.argv[1]).start_worker(WORKER)
os.read(results[0], 1)
print("ready", flush=True)
sys.stdin.readline()
os.write(orders[1], b".")
os.read(results[0], 1)
kept = in_main(80_000)
print("done", flush=True)
sys.stdin.read()
os._exit(0)
