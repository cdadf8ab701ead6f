"""List an input folder without following its links."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

SUFFIXES = (".py", ".pyi", ".pyw", ".ipynb")
MAX_FOLDER_DEPTH = 200


class Entry(NamedTuple):
    """`kind` is source, file, folder, link, special or unreadable."""

    path: PurePath
    kind: str


def is_source(path: Path) -> bool:
    if path.suffix:
        return path.suffix.lower() in SUFFIXES
    try:
        with path.open("rb") as file:
            line = file.readline(200)
    except OSError:
        return False
    return line.startswith(b"#!") and b"python" in line


def walk(root: Path, folder: PurePath | None = None, foreign: bool = False) -> Iterator[Entry]:
    """Folders precede what they hold. Nothing in a virtual environment or in `.git` is source."""
    folder = folder or PurePath()
    try:
        with os.scandir(root / folder) as listing:
            found = sorted(listing, key=lambda item: item.name)
    except OSError:
        yield Entry(folder, "unreadable")
        return
    foreign = foreign or (bool(folder.parts) and any(item.name in ("pyvenv.cfg", "conda-meta") for item in found))
    for item in found:
        path = folder / item.name
        if item.is_symlink():
            yield Entry(path, "link")
        elif item.is_dir() and len(path.parts) > MAX_FOLDER_DEPTH:
            yield Entry(path, "unreadable")
        elif item.is_dir():
            yield Entry(path, "folder")
            yield from walk(root, path, foreign or item.name == ".git")
        elif item.is_file():
            yield Entry(path, "source" if not foreign and is_source(root / path) else "file")
        else:
            yield Entry(path, "special")


def inner_link(root: Path, path: PurePath) -> str | None:
    """What a copy of the link must say to point into the copy of the tree, or None if it leaves the tree."""
    target, text = Path(os.path.realpath(root / path)), os.readlink(root / path)
    if not target.is_relative_to(root):
        return None
    stays_inside = not os.path.isabs(text) and os.path.normpath(path.parent / text).split(os.sep)[0] != ".."
    return text if stays_inside else os.path.relpath(target, (root / path).parent)
