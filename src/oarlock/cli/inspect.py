"""`oarlock inspect`: say what a saved file holds, without running it.

A kind of file is one entry of `KINDS`: a test for it, and a function that gives the lines to print.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from oarlock.errors import OarlockError

HELP = (
    "Show what PATH holds: a checkpoint, safetensors files, a Program, a sparse table, "
    "a file of export_weights, or a Paddle model (its prefix, file or folder)."
)


def section(title: str, items: Iterable[object]) -> list[str]:
    lines = [f"  {item}" for item in items]
    return [f"{title}:", *lines] if lines else [f"{title}: none"]


def counted(counts: Counter[str]) -> list[str]:
    return [f"{count:>5}  {name}" for name, count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))]


def _is_checkpoint(path: Path) -> bool:
    patterns = ("checkpoint.oarlock.json", f"shard-{'?' * 16}-*.safetensors")
    return any(path.match(pattern) or (path.is_dir() and any(path.glob(pattern))) for pattern in patterns)


def _checkpoint(path: Path) -> Iterator[str]:
    from oarlock.checkpoint.description import describe

    return describe(path if path.is_dir() else path.parent)


def _is_program(path: Path) -> bool:
    from oarlock.static.serialize import is_program

    return is_program(path)


def _program(path: Path) -> Iterator[str]:
    from oarlock.static import Program
    from oarlock.static.ir.graph import outputs
    from oarlock.static.ir.printer import plain, type_text

    program = Program.load(path)
    yield f"Program {plain(program.name)}, for {'any rank' if program.rank is None else f'rank {program.rank}'}"
    yield from section("Inputs", (f"{plain(x.meta['label'])}: {type_text(x.meta['val'])}" for x in program.arguments))
    yield from section("Outputs", (type_text(node.meta["val"]) for node in outputs(program.graph)))
    yield f"State: {len(program.state)} values"
    yield from section(f"Operators ({len(program.ops)})", counted(Counter(op.name for op in program.ops)))


def _is_table(path: Path) -> bool:
    return (path.name == "table.json" and path.is_file()) or any(
        any(path.glob(pattern)) for pattern in ("table.json", "rows-*.safetensors") if path.is_dir()
    )


def _table(path: Path) -> Iterator[str]:
    from oarlock.sparse.storage.import_export import describe

    return (f"{name}: {value}" for name, value in describe(path).items())


def _is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16) == b"oarlock.weights\n"


def _export(path: Path) -> Iterator[str]:
    from oarlock.sparse.serving.layers import Export

    return Export(path).describe()


def _is_weights(path: Path) -> bool:
    patterns = ("*.safetensors", "*.safetensors.index.json")
    if not path.is_dir():
        return path.is_file() and any(map(path.match, patterns))
    return any(any(path.glob(pattern)) for pattern in patterns) and not any(path.glob("*.pd*"))


def _weights(path: Path) -> Iterator[str]:
    from oarlock.checkpoint.description import describe_weights

    return describe_weights(path)


def _paddle(path: Path) -> Iterator[str]:
    from oarlock.paddle.description import shown, walk
    from oarlock.paddle.files import find_program, read_program
    from oarlock.paddle.loading import weights_summary
    from oarlock.paddle.translation import Translation

    try:
        program = find_program(path)
    except OarlockError as error:
        raise OarlockError(f"{error} Nor is a checkpoint, a Program or a sparse table at {path}.") from None
    description = read_program(program)
    translation = Translation(description)
    counts = Counter(shown(op.type) for op in walk(description.ops))
    kind = "training program" if translation.parts.loss else "model"
    yield f"Paddle {kind} {shown(description.path.name)} ({description.format})"
    yield from section("Inputs", translation.feeds)
    yield from section("Outputs", map(translation.variable, translation.fetches))
    yield from section(f"Operators ({counts.total()})", counted(counts))
    yield from section("Not supported", translation.unsupported)
    yield f"Weights: {weights_summary(translation)}"


# The first that matches is used. Paddle comes last: a prefix is no file, so its reader judges whatever is left.
KINDS: list[tuple[Callable[[Path], bool], Callable[[Path], Iterable[str]]]] = [
    (_is_export, _export),
    (_is_checkpoint, _checkpoint),
    (_is_table, _table),
    (_is_program, _program),
    (_is_weights, _weights),
    (lambda path: True, _paddle),
]


def inspect(path: Annotated[Path, typer.Argument(metavar="PATH")]) -> None:
    try:
        describe = next(describe for recognises, describe in KINDS if recognises(path))
        for line in describe(path):
            typer.echo(line)
    except (OarlockError, OSError) as error:
        typer.echo(f"oarlock inspect: {error}", err=True)
        raise typer.Exit(1) from None
