"""List an input tree without following its links, and write files so that none is ever left half written."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from oarlock.convert.loading import ConvertError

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


def write(path: Path, data: bytes, like: Path | None = None) -> None:
    """Replace `path` in one step, with the mode of `like`."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".oarlock-")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            if like == path:
                file.flush()
                os.fsync(descriptor)
                if os.geteuid() == 0:
                    os.fchown(descriptor, path.stat().st_uid, path.stat().st_gid)
            os.fchmod(descriptor, stat.S_IMODE(like.stat().st_mode) if like else 0o644)
        os.replace(name, path)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise


def copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    shutil.copymode(source, target)


def check_output(source: Path, output: Path) -> None:
    """Both paths are resolved, so a link cannot hide that they overlap."""
    if output == source or (output.is_file() and output.samefile(source)):
        raise ConvertError(f"the output {output} is the input; pass --in-place to overwrite it")
    if output.is_relative_to(source):
        raise ConvertError(f"the output {output} is inside the input; choose a folder outside {source}")
    if output.is_dir() and any(output.iterdir()):
        raise ConvertError(f"the output folder {output} is not empty; remove it, or choose a new one")
    if output.exists() and not output.is_dir():
        raise ConvertError(f"the output {output} exists already; remove it, or choose a new name")
