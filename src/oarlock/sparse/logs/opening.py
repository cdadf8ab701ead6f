"""Open each file of a log in its format, and check that they belong together."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs import arrow, files
from oarlock.sparse.logs.parts import Part, Signs
from oarlock.sparse.logs.schema import Chooser, Options
from oarlock.sparse.logs.text import libsvm, lines, slots
from oarlock.sparse.logs.text.part import COLUMNS, SLOTS, TextPart, kind_of, with_columns


def _parquet(path: Path, chooser: Chooser, partitions: Mapping[str, str]) -> Part:
    if not arrow.is_installed():
        raise ClickLogError(f"{path} is a Parquet file, which needs pyarrow. Run: pip install 'oarlock[parquet]'")
    from oarlock.sparse.logs.arrow.parquet import ParquetPart

    return ParquetPart(path, chooser, partitions)


def _share_layout(parts: Sequence[TextPart], kind: str, options: Options) -> None:
    """Tokens name themselves, so one parser serves all files."""
    file = str(parts[0].path)
    if options.names is not None or options.lists:
        raise ClickLogError(f"{file} holds {kind}, which name themselves. Leave names= and lists= out.")
    layout: slots.Slots | libsvm.LibSvm
    if kind == SLOTS:
        whole = (block for part in parts for block in part.written_lines())
        layout = slots.Slots(file, lines.sample(parts[0].path), options, whole)
    else:
        layout = libsvm.LibSvm(file, options)
    for part in parts:
        part.layout, part.schema = layout, layout.schema


def open_parts(paths: Sequence[Path], options: Options, reads_folders: bool) -> list[Part]:
    """Text files without a line are left out: Hive and Spark write one for a task that had no rows."""
    chooser, columns, first = Chooser(options), None, None
    parts: list[Part] = []
    of_tokens: list[TextPart] = []
    for path in paths:
        sample = None if files.is_parquet(path) else lines.sample(path)
        if sample is not None and not len(sample.spans):
            continue
        kind = COLUMNS if sample is None else kind_of(sample, options.layout)
        first = first or (path, kind)
        if kind != first[1]:
            raise ClickLogError(f"{path} holds {kind}, and {first[0]} holds {first[1]}. Open them as two logs.")
        partitions = files.partitions(path) if reads_folders else {}
        if sample is None:
            parts.append(_parquet(path, chooser, partitions))
        elif kind == COLUMNS:
            part, columns = with_columns(path, sample, chooser, partitions, columns)
            parts.append(part)
        else:
            of_tokens.append(TextPart(path, options.skips, (slots if kind == SLOTS else libsvm).first_line(sample)))
    if first is None:
        raise ClickLogError(f"{paths[0]} is empty{', and so are the other files' * (len(paths) > 1)}.")
    if of_tokens:
        _share_layout(of_tokens, first[1], options)
    signs = Signs(parts := [*parts, *of_tokens])
    for each in parts:
        each.signs = signs
    return parts
