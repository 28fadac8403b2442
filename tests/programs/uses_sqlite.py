"""Fills a database in memory and reads it back. One line reaches the allocator by many stacks."""

import sqlite3

db = sqlite3.connect(":memory:")


def fill():
    db.execute("create table notes (id, text)")
    for number in range(300):
        db.execute("insert into notes values (?, ?)", (number, "x" * 2000))


def load():
    return db.execute("select * from notes order by text").fetchall()


fill()
assert len(load()) == 300
