"""What `oarlock inspect` prints of a checkpoint."""

import reprlib
from collections.abc import Iterator
from pathlib import Path

from oarlock._util.files import locked
from oarlock.checkpoint.format import index, reader, regions, values
from oarlock.checkpoint.format.index import Index
from oarlock.checkpoint.format.values import Keys, Node, name_of, split
from oarlock.checkpoint.hf import read
from oarlock.checkpoint.state import shards


def describe(folder: Path) -> Iterator[str]:
    """The last line comes once every checksum has been compared."""
    with locked(folder, exclusive=False):
        saved = index.read(folder)
        size = sum(metadata["bytes"] for metadata in saved.files.values())
        yield f"Checkpoint (format {saved.version}), saved by {_count(saved.ranks, 'rank')}"
        yield f"{_count(len(saved.tensors), 'tensor')} in {_count(len(saved.files), 'file')} of {size:,} bytes in all"
        if parts := saved.table_files:
            tables, size = _count(len(saved.tables), "sparse table"), sum(part["bytes"] for part in parts.values())
            yield f"{tables} in {_count(len(parts), 'file')} of {size:,} bytes in all"
        names: dict[int, str] = {}
        yield from _table(_rows(saved, saved.state, (), names))
        index.check_files(saved, [*saved.files, *parts])
        for number, stored in enumerate(saved.tensors):
            reader.verify(stored, regions.whole(stored.shape), _shown(names.get(number, "a tensor")))
        for number, table in enumerate(saved.tables):
            from oarlock.checkpoint.state.table_loading import check  # which imports `oarlock.sparse`

            spec, rows, steps = check(saved, number).spec, _count(table["rows"], "row"), _count(table["steps"], "step")
            yield f"Sparse table {number}, {_shown(table['name'])}: {rows} of dimension {spec.dim}, after {steps}"
            yield f"  {spec.optimizer!r}" + f", {spec.accessor!r}" * (spec.accessor is not None)
            yield f"  Saves: 1 whole, {len(table['saves']) - 1} incremental"
        yield "Checksums: all match"


def describe_weights(path: Path) -> Iterator[str]:
    """Of an export, or of files from the hub."""
    tensors = read.SafetensorsFiles(path).tensors
    files = {piece.file for stored in tensors.values() for piece in stored.pieces}
    yield f"Safetensors: {_count(len(tensors), 'tensor')} in {_count(len(files), 'file')}"
    yield from _table((name, shards.type_text(stored.dtype, stored.shape)) for name, stored in sorted(tensors.items()))
    yield "Checksums: none in this format. Headers and sizes agree."


def _table(rows: Iterator[tuple[str, str]]) -> Iterator[str]:
    shown = [(_shown(name), text) for name, text in rows]
    width = min(max((len(name) for name, _ in shown), default=0), 70)
    return (f"  {name:{width}}  {text}" for name, text in shown)


def _rows(saved: Index, node: Node, keys: Keys, names: dict[int, str]) -> Iterator[tuple[str, str]]:
    (tag, contents), name = split(node), name_of(keys)
    if tag == "tensor":
        stored = saved.tensors[contents]
        note = f"tied to {_shown(names[contents])}" if contents in names else _count(len(stored.pieces), "piece")
        names.setdefault(contents, name)
        yield name, f"{shards.type_text(stored.dtype, stored.shape)}, {note}"
    elif tag == "table":
        yield name, _shown(f"{contents[1]} of sparse table {contents[0]}")
    elif tag == "array":
        yield name, f"NumPy array of {contents[0]!r}, {contents[1]!r}"
    elif tag == "sparse":
        yield name, f"sparse tensor in {contents[0]!r} layout, {contents[1]!r}"
    elif tag == "by_rank":
        for members, variant in contents:
            yield from (
                (inner, f"{text} (rank {', '.join(map(str, members))})")
                for inner, text in _rows(saved, variant, keys, names)
            )
    elif tag in values.MAPPINGS and contents:
        for key, item in values.items_of(contents).items():
            yield from _rows(saved, item, (*keys, key), names)
    elif tag == "deque":
        yield from _rows(saved, contents[1], keys, names)
    elif tag in values.SEQUENCES and any(
        split(item)[0] in values.MAPPINGS or values.holds_tensor(item) for item in contents
    ):
        for number, item in enumerate(contents):
            yield from _rows(saved, item, (*keys, number), names)
    else:
        yield name, _shown(_Brief().repr(values.decode(node, keys)))


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() < 1000 else f"an integer of {x.bit_length()} bits"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _shown(text: str) -> str:
    """A key must not send escape codes to the terminal."""
    return text if text.isprintable() else ascii(text)
