"""Load a package's names on first use, so that a program waits only for the libraries that it needs."""

import importlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any


class LazyExports:
    """`exports` maps a module, absolute or relative to `package`, to its names with spaces between.

    The package binds `resolve` as its `__getattr__`, and `listing` as its `__dir__`.
    """

    def __init__(self, package: str, exports: Mapping[str, str], submodules: Iterable[str] = ()) -> None:
        self._package, self._submodules = package, frozenset(submodules)
        self._sources = {name: module for module, names in exports.items() for name in names.split()}
        self.names = sorted(self._sources)

    def resolve(self, name: str) -> Any:
        if name in self._submodules:
            return importlib.import_module(f".{name}", self._package)
        if name not in self._sources:
            raise AttributeError(f"module {self._package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(self._sources[name], self._package), name)
        setattr(sys.modules[self._package], name, value)
        return value

    def listing(self) -> list[str]:
        return sorted({*self.names, *self._submodules, *getattr(sys.modules[self._package], "__all__", ())})
