"""Find a program's weights: in one file beside it, or in a file for each."""

from collections.abc import Sequence
from pathlib import Path, PurePath

import torch

from oarlock.paddle.description import PaddleFileError, Variable, shown
from oarlock.paddle.files.parameters import read_parameters

SUFFIXES = (".json", ".pdmodel")
# The names that Paddle 1 and fleet give to a program, and to its weights if they share a file.
BARE_PROGRAMS = ("__model__", "model")
BARE_WEIGHTS = ("__params__", "params", "__variables__")


def parameter_file(program: Path) -> Path:
    """The file that holds all weights. It may not exist."""
    if program.suffix in SUFFIXES:
        return program.with_suffix(".pdiparams")
    own = Path(f"{program}.pdiparams")
    if program.name not in BARE_PROGRAMS:
        return own
    files = [*map(program.with_name, BARE_WEIGHTS), own]
    return next(filter(Path.is_file, files), files[0])


def _own_file(program: Path, name: str) -> Path | None:
    # The name comes from the program, and must not lead out of its folder.
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        return None
    try:
        return program.parent / name if (program.parent / name).is_file() else None
    except OSError:
        return None


def saved_names(program: Path, variables: Sequence[Variable]) -> frozenset[str]:
    is_whole = parameter_file(program).exists()
    return frozenset(variable.name for variable in variables if is_whole or _own_file(program, variable.name))


def read_own_files(
    program: Path, variables: Sequence[Variable], needed: set[str], skip_data: bool = False
) -> dict[str, torch.Tensor]:
    """Only the variables that are `needed` must have a file."""
    tensors: dict[str, torch.Tensor] = {}
    for variable in variables:
        if file := _own_file(program, variable.name):
            tensors |= read_parameters(file, [variable], skip_data)
        elif variable.name in needed:
            raise PaddleFileError(
                f"{program.parent} has a file for each weight, but none named {shown(variable.name)},"
                f" which {program.name} needs."
            )
    return tensors
