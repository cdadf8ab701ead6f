"""Put a program and its weights together."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.paddle.description import PaddleFileError, shown
from oarlock.paddle.files import find_program, read_program
from oarlock.paddle.files.parameters import fits, read_parameters
from oarlock.paddle.files.weights import parameter_file, read_own_files
from oarlock.paddle.interpreter.steps import execute
from oarlock.paddle.interpreter.values import Run, tensor
from oarlock.paddle.module import Model
from oarlock.paddle.translation import Translation


def _startup_file(translation: Translation) -> Path | None:
    """The program that makes first values for one that was saved whole, without feeds, fetches or weights."""
    path = translation.description.path.with_name("startup.pdmodel")
    return path if translation.description.fetches is None and path.is_file() else None


def _initial_values(path: Path, main: Translation) -> dict[str, Tensor]:
    description, rings = read_program(path), main.rings
    # What the main program leaves to its tables may be declared with billions of rows.
    unwanted = {name for name, variable in main.description.variables.items() if not variable.persistable}
    unwanted -= {name for op in description.ops for name in op.reads}
    description.ops = [
        op for op in description.ops if op.type != "fake_init" and not (op.writes and unwanted.issuperset(op.writes))
    ]
    startup = Translation(description, [], rings)
    startup.check()
    scope, run = dict(startup.known), Run(torch.device("cpu"), rings=rings)
    if unmade := [variable.name for variable in startup.state if variable.name not in startup.rewritten]:
        raise PaddleFileError(f"{path} is not a startup program: it reads {shown(unmade[0])}.")
    execute(startup.forward, scope, run)
    return {name: tensor(scope[name], run.device) for name in startup.rewritten}


def _as_declared(value: Tensor, shape: Sequence[int] | None) -> Tensor:
    """Paddle's metrics start their sums as zeros of another shape, and the first step cuts them to the declared one."""
    if shape is None or min(shape, default=0) < 0 or math.prod(shape) > value.numel() or value.any():
        return value
    return value.new_zeros(shape)


def _state(translation: Translation, given: Mapping[str, Any] | None) -> dict[str, Tensor]:
    program, file = translation.description.path, parameter_file(translation.description.path)
    source: object
    if given is not None:
        source = "state="
        values = {n: x.detach() if isinstance(x, Tensor) else torch.from_numpy(np.array(x)) for n, x in given.items()}
        values = {name: value.clone() for name, value in values.items()}
    elif file.exists():
        return read_parameters(file, translation.description.stored)
    elif not translation.state:
        return {}
    elif translation.description.saved:
        return read_own_files(program, translation.description.stored, translation.read)
    elif source := _startup_file(translation):
        values = _initial_values(source, translation)
    else:
        raise PaddleFileError(
            f"The parameter file {file} is missing, and {program.name} needs {len(translation.state)} tensors from it,"
            " or a file for each."
        )
    for variable in translation.description.stored:
        value = values.get(variable.name)
        if value is None and variable.name in translation.read:
            raise PaddleFileError(f"{source} has no value for {variable}, which {program} needs.")
        if value is not None and variable.name in translation.rewritten:
            values[variable.name] = value = _as_declared(value, variable.shape)
        if value is not None and not fits(variable, value.dtype, value.shape):
            raise PaddleFileError(f"{source} gives {value.dtype}{list(value.shape)} for {variable} of {program}.")
    return {
        variable.name: values[variable.name] for variable in translation.description.stored if variable.name in values
    }


def weights_summary(translation: Translation) -> str:
    """Where the weights would come from. A parameter file is checked, but its values are not read."""
    stored, file = translation.description.stored, parameter_file(translation.description.path)
    if file.exists() or translation.description.saved:
        if file.exists():
            tensors, place = read_parameters(file, stored, skip_data=True), shown(file.name)
        else:
            tensors, place = read_own_files(translation.description.path, stored, translation.read, True), "a file each"
        return f"{len(tensors)} tensors, {sum(x.numel() for x in tensors.values()):,} values, in {place}"
    if not translation.state:
        return "none"
    if startup := _startup_file(translation):
        return f"{len(stored)} tensors, made by {startup.name}"
    return f"{len(stored)} tensors, but {shown(file.name)} is missing"


def _table_id(name: str, table: Any) -> int:
    number = getattr(table, "table_id", table)
    if type(number) is not int or number < 0:
        raise PaddleFileError(f"tables= gives {table!r} for {shown(name)}. Give a table_id, or a table that has one.")
    return number


def load(
    path: str | os.PathLike[str],
    *,
    fetch: str | Sequence[str] | None = None,
    state: Mapping[str, Any] | None = None,
    rings: Mapping[int, Sequence[int]] | None = None,
    tables: Mapping[str, Any] | None = None,
) -> Model:
    """Load a Paddle model as an `nn.Module`. Each rank that needs it loads it on its own.

    Args:
        path: The model's prefix, its program (.pdmodel, .json or `__model__`), its parameter file, or their folder.
        fetch: The variables to return in place of the program's outputs.
        state: Weights by name, in place of the parameter file.
        rings: The global ranks behind each `ring_id`. Ring 0 defaults to the whole job.
        tables: The `table_id`, or a table that has one, for the weight of a `sparse_embedding`. By default tables are
            numbered as Paddle's servers number them.

    Raises:
        PaddleFileError: A file is missing or damaged, or does not go with the others.
        UnsupportedError: Some operators or attribute values are not implemented. It lists them all.

    Example:
        A model saved as inference/model.pdmodel runs with `(logits,) = ol.paddle.load("inference/model")(image)`.

        >>> ol.paddle.load("absent/model")
        Traceback (most recent call last):
        oarlock.paddle.description.PaddleFileError: There is no file absent/model.pdmodel or absent/model.json. ...
    """
    description = read_program(find_program(Path(path).expanduser()))
    table_ids = {name: _table_id(name, table) for name, table in (tables or {}).items()}
    translation = Translation(description, [fetch] if isinstance(fetch, str) else fetch, rings, table_ids)
    translation.check()
    return Model(translation, _state(translation, state))
