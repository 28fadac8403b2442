"""A Flask application that caches each product for ever. It also makes objects that it does not keep."""

import itertools
import json

import flask  # type: ignore[import-not-found]


class Product:
    def __init__(self, number):
        self.name = f"product {number}"
        self.text = str(number) * 30


class Catalog:
    def __init__(self):
        self.cache = {}


app = flask.Flask(__name__)
catalog = Catalog()
numbers = itertools.count()
# With --preload the workers share this with their parent.
model = [bytes(1 << 20) + b"." for _ in range(40)]


@app.route("/")
def products():
    shown = [json.dumps({"row": row}) * 10 for row in range(500)]
    for number in itertools.islice(numbers, 500):
        catalog.cache[number] = Product(number)
    return str(len(shown))
