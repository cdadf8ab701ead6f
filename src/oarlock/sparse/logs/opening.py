"""Open each file of a log in its format, and check that they belong together."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs import arrow, files
from oarlock.sparse.logs.parts import Part, Signs
from oarlock.sparse.logs.schema import Chooser, Options
from oarlock.sparse.logs.text import libsvm, lines, slots
from oarlock.sparse.logs.text.part import COLUMNS, SLOTS, TextPart, kind_of, with_columns


def _parquet(path: Path) -> ModuleType:
    if not arrow.is_installed():
        raise ClickLogError(f"{path} is a Parquet file, which needs pyarrow. Run: pip install 'oarlock[parquet]'")
    from oarlock.sparse.logs.arrow import parquet

    return parquet


def _share_layout(parts: Sequence[TextPart], kind: str, options: Options) -> None:
    """Tokens name themselves, so one parser serves all files."""
    file = str(parts[0].path)
    if options.names is not None or options.lists or options.typed:
        raise ClickLogError(f"{file} holds {kind}, which name themselves. Leave names=, lists= and typed= out.")
    layout: slots.Slots | libsvm.LibSvm
    if kind == SLOTS:
        whole = (block for part in parts for block in part.written_lines())
        layout = slots.Slots(file, lines.sample(parts[0].path), options, whole)
    else:
        layout = libsvm.LibSvm(file, options)
    for part in parts:
        part.layout, part.schema = layout, layout.schema


def open_parts(paths: Sequence[Path], options: Options, reads_folders: bool) -> list[Part]:
    """Of several files, those without a line or a row are left out: Hive and Spark write one for an idle task."""
    chooser, columns, first = Chooser(options), None, None
    parts: list[Part] = []
    of_tokens: list[TextPart] = []
    for path in paths:
        sample = None if files.is_parquet(path) else lines.sample(path)
        if not (len(paths) == 1 or _parquet(path).has_rows(path) if sample is None else len(sample.spans)):
            continue
        kind = COLUMNS if sample is None else kind_of(sample, options.layout)
        first = first or (path, kind)
        if kind != first[1]:
            raise ClickLogError(f"{path} holds {kind}, and {first[0]} holds {first[1]}. Open them as two logs.")
        partitions = files.partitions(path) if reads_folders else {}
        if sample is None:
            parts.append(_parquet(path).ParquetPart(path, chooser, partitions))
        elif kind == COLUMNS:
            part, columns = with_columns(path, sample, chooser, partitions, columns)
            parts.append(part)
        else:
            of_tokens.append(TextPart(path, options.skips, (slots if kind == SLOTS else libsvm).first_line(sample)))
    if first is None:
        raise ClickLogError(f"{paths[0]} is empty{', and so are the other files' * (len(paths) > 1)}.")
    # What Parquet holds as booleans or times, text in the same log spells in its writer's own way.
    typed = {name for part in parts for name in part.typed_slots if name not in part.schema.typed}
    if typed and columns:
        return open_parts(paths, dataclasses.replace(options, typed=[*options.typed, *sorted(typed)]), reads_folders)
    if of_tokens:
        _share_layout(of_tokens, first[1], options)
    signs = Signs(parts := [*parts, *of_tokens])
    for each in parts:
        each.signs = signs
    return parts
