"""Keeps what the standard library's C code has parsed."""

import json
import sys

TEXT = json.dumps("x" * 70_001)
kept = []


def remember():
    kept.append(json.loads(TEXT))  # leaks


print("ready", flush=True)
sys.stdin.readline()
for _ in range(100):
    remember()
print("done", flush=True)
sys.stdin.read()
