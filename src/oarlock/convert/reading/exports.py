"""Which names the files of a project import from each other.

Most files are never parsed, so this searches their text. It may find too much, which only keeps an import alive.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePath

_FROM = re.compile(rb"from[ \t]+(\.*)([\w.]*)[ \t]+import[ \t]*(\([^)]{0,20000}\)|(?:\\\r?\n|[^\r\n#;])*)")
_PLAIN = re.compile(rb"import[ \t]+([\w. \t,]+)")
_CLAUSE = re.compile(rb"([\w.]+|\*)(?:\s+as\s+(\w+))?")
_COMMENT = re.compile(rb"#[^\r\n]*")
_WORD = re.compile(rb"(?<![\w.])[A-Za-z]\w*")

Module = tuple[str, ...]


def _module(path: PurePath) -> Module:
    return path.parent.parts if path.stem == "__init__" else (*path.parent.parts, path.stem)


class Exports:
    """`paths` are the source files. All paths start with the project folder's own name."""

    def __init__(self, paths: Iterable[PurePath]) -> None:
        self.names: dict[PurePath, set[str]] = defaultdict(set)
        self._stars: list[tuple[PurePath, PurePath]] = []
        self._by_ending: dict[Module, list[PurePath]] = defaultdict(list)
        for path in paths:
            module = _module(path)
            for start in range(len(module)):
                self._by_ending[module[start:]].append(path)

    def _imports(self, path: PurePath, data: bytes) -> Iterator[tuple[Module, str, bytes]]:
        """Each import's module, the name taken from it, and the name that it gets here."""
        for dots, dotted, clauses in _FROM.findall(data):
            module = tuple(dotted.decode().split(".")) if dotted else ()
            base = path.parts[: -len(dots)] if dots else ()
            for name, local in _CLAUSE.findall(_COMMENT.sub(b"", clauses)):
                yield base + module, name.decode(), local or name
        for match in _PLAIN.finditer(data):
            if b"from" not in data[data.rfind(b"\n", 0, match.start()) + 1 : match.start()]:
                for name, local in _CLAUSE.findall(match[1]):
                    *module_path, last = name.decode().split(".")
                    yield tuple(module_path), last, local or name

    def read(self, path: PurePath, data: bytes) -> None:
        if path.suffix == ".ipynb":
            data = data.replace(b"\\n", b"\n")
        imports = list(self._imports(path, data))
        for module, name, local in imports:
            for exporter in self._by_ending.get(module, ()):
                if name != "*":
                    self.names[exporter].add(name)
                elif exporter != path:
                    self._stars.append((exporter, path))
                    own = {local.partition(b".")[0] for _, _, local in imports}
                    self.names[exporter].update(word.decode() for word in set(_WORD.findall(data)) - own)
            for exporter in self._by_ending.get((*module, name), ()):
                used = re.findall(re.escape(local) + rb"\.(\w+)", data)
                self.names[exporter].update(word.decode() for word in used)

    def follow_stars(self) -> None:
        """What is taken from a file may have come to it by a star import, through any number of files."""
        while passed := [
            (exporter, importer)
            for exporter, importer in self._stars
            if not self.names[importer] <= self.names[exporter]
        ]:
            for exporter, importer in passed:
                self.names[exporter] |= self.names[importer]
