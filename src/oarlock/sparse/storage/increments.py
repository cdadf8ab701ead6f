"""Which earlier saves an incremental one adds to, and when it starts afresh instead (compaction).

A folder always has every file that its index lists: those of another folder's saves are hard-linked into it.
"""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from oarlock.comm.settings import settings
from oarlock.sparse.engine.spec import Spec
from oarlock.sparse.errors import TableFileError
from oarlock.sparse.storage import files
from oarlock.sparse.storage.backend import Backend
from oarlock.sparse.storage.contents import Chain, Contents

# A chain that has outgrown a whole save by this factor is replaced by one. The last increment may add one more.
_MOST_GROWTH = 1.5
_SMALL_BYTES = 32 << 10
# What a file adds to the index, and an increment to the disk's blocks.
_PART_BYTES, _SAVE_BYTES = 200, 4096
_MOST_INCREMENTS = 32
_FOLDERS_REMEMBERED = 16
# Reading all of a large base at each save would cost what increments are meant to spare, so its files take turns.
_CHECKED_WHOLE_BYTES, _TURNS = 32 << 20, 8

_chains: "weakref.WeakKeyDictionary[Backend, dict[Path, Chain]]" = weakref.WeakKeyDictionary()


def remember(backend: Backend, chain: Chain) -> None:
    """Call this when the table has been saved as `chain`, or loaded from it."""
    others = [(folder, known) for folder, known in _chains.get(backend, {}).items() if folder != chain.folder]
    _chains[backend] = dict([*others, (chain.folder, chain)][-_FOLDERS_REMEMBERED:])


def known(backend: Backend, folder: Path | None = None) -> list[Chain]:
    """The chains that a save in `folder` might add to: that folder's own, and then the newest first."""
    newest_first = list(_chains.get(backend, {}).values())[::-1]
    return sorted(newest_first, key=lambda chain: chain.folder != folder)


def base(
    chains: list[Chain], spec: Spec, count: int, folder: Path, prefix: str, pace: Callable[..., Iterable[Any]] = iter
) -> list[dict[str, Any]]:
    """The saves to add to, whose files are then in `folder` under `prefix`. Empty if the next should be whole."""
    for chain in chains:
        with contextlib.suppress(TableFileError, OSError):  # it was deleted, or cannot be linked to from here
            files.check_sizes(chain.folder, {"saves": chain.saves})
            saves = [_linked(save, chain.folder, folder, prefix) for save in _worth_keeping(chain.saves, spec, count)]
            for part in pace(_due_for_a_check(saves, chain, folder)):
                if not files.is_intact(folder, part):
                    settings.say(
                        f"The save in {chain.folder} is damaged, and so is any that shares its files: the checksum of"
                        f" {part['file']} is wrong. The table is now saved whole."
                    )
                    return []
            return saves
    return []


def _due_for_a_check(saves: list[dict[str, Any]], chain: Chain, folder: Path) -> Iterator[dict[str, Any]]:
    """The parts that have been written to since their commit, and those whose turn it is."""
    parts, committed = files.parts_of({"saves": saves}), chain.listed_in.stat().st_mtime_ns
    turns = 1 if sum(part["bytes"] for part in parts) <= _CHECKED_WHOLE_BYTES else _TURNS
    for place, part in enumerate(parts):
        if (place - len(chain.saves)) % turns == 0 or (folder / part["file"]).stat().st_mtime_ns > committed:
            yield part


def _worth_keeping(saves: list[dict[str, Any]], spec: Spec, count: int) -> list[dict[str, Any]]:
    size = sum(part["bytes"] + _PART_BYTES for part in files.parts_of({"saves": saves})) + _SAVE_BYTES * len(saves[1:])
    if size > max(_MOST_GROWTH * count * (4 * spec.width + 8), _SMALL_BYTES):
        return []
    # Many small increments become one, of all that has changed since the whole save.
    return saves[:1] if len(saves) > _MOST_INCREMENTS else saves


def _linked(save: dict[str, Any], source: Path, folder: Path, prefix: str) -> dict[str, Any]:
    parts = [{**part, "file": f"{prefix}-{part['file'].partition('-')[2]}"} for part in save["parts"]]
    for old, new in zip(save["parts"], parts, strict=True):
        if not (folder / new["file"]).exists():  # a name is never used for other bytes
            os.link((source / old["file"]).resolve(), folder / new["file"])
    files.check_sizes(folder, {"saves": [{"parts": parts}]})
    return {**save, "parts": parts}


def last_name(saves: list[dict[str, Any]]) -> str | None:
    return saves[-1]["name"] if saves else None


def write(now: Contents, earlier: list[dict[str, Any]], folder: Path, prefix: str, like: Path | None) -> files.Index:
    """Write the files of a snapshot that was taken against `earlier`, and return what an index must say of it."""
    blocks = ({"ids": ids} if rows is None else {"ids": ids, "rows": rows} for ids, rows in now.blocks)
    save = {"name": now.name, "parts": files.write_parts(folder, f"{prefix}-{now.name}", blocks, like)}
    saves = [save] if now.is_whole else [*earlier, save]
    return {"settings": now.spec.to_json(), "rows": now.count, "steps": now.steps, "saves": saves}
