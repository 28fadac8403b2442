"""Runs a script as PyInstaller would: code has relative paths, and extensions come from the bundle."""

import importlib.machinery
import os
import sys

script, extensions = sys.argv[1:]


def code_of(path, top):
    with open(path, "rb") as source:
        return compile(source.read(), os.path.relpath(path, top), "exec")


def get_code(loader, _name):
    return code_of(loader.path, os.path.dirname(os.__file__))


setattr(importlib.machinery.SourceFileLoader, "get_code", get_code)
sys.path.insert(0, extensions)
exec(code_of(script, os.path.dirname(script)), {"__name__": "__main__"})
