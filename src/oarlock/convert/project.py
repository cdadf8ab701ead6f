"""Convert a file or a folder: choose the files worth parsing, convert them in parallel, and write the result."""

import functools
import gc
import multiprocessing
import os
import re
import stat
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path, PurePath

from oarlock.convert import output
from oarlock.convert.reading import folders
from oarlock.convert.reading.exports import Exports
from oarlock.convert.reading.source import MAX_SOURCE_BYTES
from oarlock.convert.rewriting.engine import Context
from oarlock.convert.rewriting.files import Result, convert_file, failure, mentions
from oarlock.convert.rewriting.marks import Finding
from oarlock.convert.rewriting.notebooks import MAX_NOTEBOOK_BYTES
from oarlock.convert.rules.loading import SUPPORT, ConvertError
from oarlock.convert.rules.table import Table

# Below this much source, starting workers costs more than it saves.
PARALLEL_BYTES = 200_000

_RELATIVE = re.compile(rb"^[ \t]*from[ \t]+\.", re.MULTILINE)

Job = tuple[PurePath, bytes, Context]
_table: Table


def _start_worker(table: Table) -> None:
    global _table
    _table = table
    # Trees are many small objects, and by default looking for cycles among them takes half the time.
    gc.freeze()
    gc.set_threshold(200_000)


def _work(job: Job) -> Result:
    return convert_file(job[0], job[1], _table, job[2])


def _run(jobs: list[Job], table: Table) -> Iterator[Result]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores, len(jobs), sum(len(data) for _, data, _ in jobs) // PARALLEL_BYTES + 1)
    if workers < 2:
        yield from (convert_file(path, data, table, context) for path, data, context in jobs)
        return
    jobs = sorted(jobs, key=lambda job: -len(job[1]))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (table,)) as pool:
        for job, future in [(job, pool.submit(_work, job)) for job in jobs]:
            try:
                yield future.result()
            except BrokenExecutor:
                yield failure(job[0], "a worker process ended early, perhaps for lack of memory")


class Project:
    """`results` has an entry for each path that was parsed or has a finding. Paths are relative to `root`."""

    def __init__(self, path: Path, table: Table) -> None:
        self.source, self.table = Path(os.path.realpath(path)), table
        if not self.source.is_dir() and not self.source.is_file():
            raise ConvertError(
                f"{path} is not a file or a folder" if self.source.exists() else f"{path} does not exist"
            )
        self.single = self.source.is_file()
        self.root = self.source.parent if self.single else self.source
        if self.single and not folders.is_source(self.source):
            raise ConvertError(f"{path} is not Python source or a notebook; its name must end in .py or .ipynb")
        self.entries = (
            [folders.Entry(PurePath(self.source.name), "source")] if self.single else list(folders.walk(self.root))
        )
        self.results: dict[PurePath, Result] = {}
        self.support: dict[PurePath, bytes] = {}
        self._support_folders: dict[PurePath, set[PurePath]] = {}

    def _read(self, path: PurePath) -> bytes | None:
        limit = MAX_NOTEBOOK_BYTES if path.suffix.lower() == ".ipynb" else MAX_SOURCE_BYTES
        try:
            if (self.root / path).stat().st_size > limit:
                reason = f"it is larger than the limit of {limit >> 20} MiB"
            elif b"\0" in (data := (self.root / path).read_bytes()):
                wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
                reason = "it is UTF-16, which Python cannot read; save it as UTF-8" if wide else "it is a binary file"
            else:
                return data
        except OSError as error:
            reason = f"it cannot be read: {error.strerror}"
        self.results[path] = failure(path, reason)
        return None

    def _is_package(self, folder: PurePath) -> bool:
        return (self.root / folder / "__init__.py").is_file()

    def _context(self, path: PurePath, data: bytes, exports: set[str]) -> Context:
        top = path.parent
        while top.parts and self._is_package(top):
            top = top.parent
        in_package = self._is_package(top) and not self.single
        searched = [] if self._is_package(top) else [top, PurePath()]
        # Only torch: a user's own rules may well be about a module of the project.
        shadowed = any((self.root / at / "torch.py").is_file() or self._is_package(at / "torch") for at in searched)
        # A script finds a support module in its own folder. A package's module finds it beside the package, or, if
        # the package is all that we write, inside it. A script in a package may be run either way.
        script = (b"__main__" in data and not _RELATIVE.search(data)) or path.suffix != ".py"
        self._support_folders[path] = {path.parent, top} if script else {top}
        level = len(path.parts) if in_package and not script else 0
        return Context(frozenset(exports), frozenset(["torch"] * shadowed), path.stem == "__init__", level)

    def convert(self) -> None:
        sources = {path: data for path, kind in self.entries if kind == "source" and (data := self._read(path))}
        ours = set(self.table.support)
        chosen = [path for path, data in sources.items() if path.parent.name not in ours and mentions(data, self.table)]
        name = PurePath(self.root.name)
        exports = Exports(name / path for path in sources)
        for path, data in sources.items() if chosen else ():
            exports.read(name / path, data)
        exports.follow_stars()
        jobs = [
            (path, sources[path], self._context(path, sources[path], exports.names[name / path])) for path in chosen
        ]
        self.results.update((result.path, result) for result in _run(jobs, self.table))
        for path, _, context in jobs:
            for package in context.shadowed:
                self._note(path, "note", f"{package} is a module of this project here, so its names were left alone")
            for module in self.results[path].support:
                self._add_support(self.results[path], module)
        for path, kind in self.entries:
            if kind == "link" and folders.inner_link(self.root, path) is None:
                self._note(path, "skipped", "it is a link that leaves the input, and was not followed")
            elif kind == "special":
                self._note(path, "skipped", "it is a pipe, a socket or a device")
            elif kind == "unreadable":
                self._note(path, "failed", f"the folder cannot be listed, or lies over {folders.MAX_FOLDER_DEPTH} deep")

    def _note(self, path: PurePath, kind: str, reason: str) -> None:
        self.results.setdefault(path, Result(path)).findings.append(Finding(kind, None, "", reason))

    def _add_support(self, result: Result, module: str) -> None:
        files = {
            folder / module / name: data
            for folder in self._support_folders[result.path]
            for name, data in _support(module)
        }
        taken = [path for path, data in files.items() if not self.single and _differs(self.root / path, data)]
        if taken:
            self._note(result.path, "failed", f"it needs the support file {taken[0]}, but another file has that name")
            result.data = None
        else:
            self.support.update(files)

    def destination(self, path: Path) -> Path:
        """Where the input goes: a file goes into `path` unless that is a file's name."""
        resolved = Path(os.path.realpath(path))
        output.check_path(self.source, resolved)
        named = path.suffix.lower() in folders.SUFFIXES and not resolved.is_dir()
        return resolved / self.source.name if self.single and not named else resolved

    def write(self, destination: Path) -> None:
        """`destination` is the input itself when converting in place."""
        folder, in_place = destination.parent if self.single else destination, destination == self.source
        for path, data in self.support.items():
            if _differs(folder / path, data):
                raise ConvertError(f"the support module {folder / path} would overwrite another file; move that away")
        is_copy = not self.single and not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        if is_copy:
            self._copy(folders.Entry(PurePath(), "folder"), self.root, folder)
        # First, so that an interrupted run leaves no file that imports a missing module.
        for path, data in self.support.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            if not (folder / path).exists():
                output.write(folder / path, data)
        for entry in self.entries:
            source, target = self.root / entry.path, destination if self.single else folder / entry.path
            result = self.results.get(entry.path)
            try:
                if result and result.data is not None:
                    output.write(target, result.data, source)
                elif not in_place:
                    self._copy(entry, source, target)
            except OSError as error:
                self._note(entry.path, "failed", f"it cannot be written to {target}: {error.strerror}")

    def _copy(self, entry: folders.Entry, source: Path, target: Path) -> None:
        if entry.kind == "folder":
            target.mkdir(exist_ok=True)
            target.chmod(stat.S_IMODE(source.stat().st_mode) | stat.S_IRWXU)
        elif entry.kind in ("source", "file"):
            output.copy(source, target)
        elif entry.kind == "link" and (text := folders.inner_link(self.root, entry.path)):
            target.symlink_to(text)


@functools.cache
def _support(package: str) -> list[tuple[str, bytes]]:
    return [(path.name, path.read_bytes()) for path in sorted((SUPPORT / package).glob("*.py"))]


def _differs(path: Path, data: bytes) -> bool:
    if path.parent.is_symlink() or path.parent.is_file():
        return True
    return path.is_symlink() or (path.exists() and (not path.is_file() or path.read_bytes() != data))
