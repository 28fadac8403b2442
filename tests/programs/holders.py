"""Keeps memory in each way that Python has. Each way has a size of its own, which tracemalloc measures.

Prints each variable's bytes as JSON, and waits for its input to end.
"""

import asyncio
import collections
import functools
import gc
import json
import sys
import threading
import tracemalloc
import weakref

COUNT = 4000
SECRET = "hunter2_is_data"


class Product:
    registry: list = []

    def __init__(self, number, size):
        self.name = "product %d" % number
        self.body = bytes(size) + b"."


class Slotted:
    __slots__ = ("rows", "title")
    rows: tuple


class Node:
    def __init__(self, rest):
        self.rest = rest
        self.body = bytearray(300)


class Catalog:
    def __init__(self):
        self.cache = {}
        self.history: collections.deque = collections.deque()
        self.title = "catalog"


def products(size):
    return [Product(number, size) for number in range(COUNT)]


def make_recorder():
    seen = []

    def record(items):
        seen.extend(items)

    return record


@functools.lru_cache(maxsize=None)
def price(number):
    return bytes(700) + b"."


def remember(items, memo=[]):
    memo.extend(items)


def work(ready):
    batch = products(900)
    ready.set()
    threading.Event().wait()
    return batch


async def consume(ready):
    backlog = products(1000)
    ready.set()
    await asyncio.sleep(3600)
    return backlog


def stream():
    pending = products(1100)
    yield from pending


def fail():
    attachment = bytes(3_000_000) + b"."
    raise ValueError(len(attachment))


def in_thread(target):
    ready = threading.Event()
    threading.Thread(target=target, args=(ready,), daemon=True).start()
    ready.wait()


def fill(name):
    global head, rows
    if name == "catalog.cache":
        catalog.cache.update(("%s %d" % (SECRET, key), value) for key, value in enumerate(products(2000)))
    elif name == "catalog.history":
        catalog.history.extend(products(300))
    elif name == "Product.registry":
        Product.registry.extend(products(400))
    elif name == "slotted.rows":
        slotted.rows = tuple(products(500))
    elif name == "record.<closure>.seen":
        record(products(600))
    elif name == "price":
        for number in range(1000, 1000 + COUNT):
            price(number)
    elif name == "remember.__defaults__[…]":
        remember(products(800))
    elif name == "work.<locals>.batch":
        in_thread(work)
    elif name == "consume.<locals>.backlog":
        in_thread(lambda ready: asyncio.run(consume(ready)))
    elif name == "stream.<locals>.pending":
        rows = stream()
        next(rows)
    elif name == "head":
        for _ in range(COUNT):
            head = Node(head)
    elif name == "tags":
        tags.update("é" * 300 + str(number) for number in range(COUNT))
    elif name == "settings[…]":
        settings[SECRET] = products(1200)
    elif name == "fail.<locals>.attachment":
        try:
            fail()
        except ValueError as error:
            errors.append(error)
    elif name == "garbage":
        for product in products(1300):
            product.body = [product, product.body]


gc.disable()
watched: weakref.WeakValueDictionary = weakref.WeakValueDictionary()
catalog, slotted, record = Catalog(), Slotted(), make_recorder()
head: object = None
rows = None
tags: set = set()
errors: list = []
settings: dict = {"debug": False}
truth = {}
tracemalloc.start()
for variable in sys.argv[1:]:
    before = tracemalloc.get_traced_memory()[0]
    fill(variable)
    truth[variable] = tracemalloc.get_traced_memory()[0] - before
tracemalloc.stop()
watched.update(enumerate(Product.registry))
print(json.dumps(truth), flush=True)
sys.stdin.read()
