"""Put a program and its weights together."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.paddle.description import PaddleFileError, shown
from oarlock.paddle.files import find_program, parameter_file, read_program
from oarlock.paddle.files.parameters import fits, read_parameters
from oarlock.paddle.interpreter.steps import execute
from oarlock.paddle.interpreter.values import Run, tensor
from oarlock.paddle.module import Model
from oarlock.paddle.translation import Translation


def _startup_file(translation: Translation) -> Path | None:
    """The program that makes first values for one that was saved whole, without feeds, fetches or weights."""
    path = translation.description.path.with_name("startup.pdmodel")
    return path if translation.description.fetches is None and path.is_file() else None


def _initial_values(path: Path, rings: Mapping[int, Sequence[int]]) -> dict[str, Tensor]:
    startup = Translation(read_program(path), [], rings)
    startup.check()
    scope, run = dict(startup.known), Run(torch.device("cpu"), rings=rings)
    if unmade := [variable.name for variable in startup.state if variable.name not in startup.rewritten]:
        raise PaddleFileError(f"{path} is not a startup program: it reads {shown(unmade[0])}.")
    execute(startup.forward, scope, run)
    return {name: tensor(scope[name], run.device) for name in startup.rewritten}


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
    elif source := _startup_file(translation):
        values = _initial_values(source, translation.rings)
    else:
        raise PaddleFileError(
            f"The parameter file {file} is missing, and {program.name} needs {len(translation.state)} tensors from it."
        )
    for variable in translation.description.stored:
        value = values.get(variable.name)
        if value is None and variable.name in translation.read:
            raise PaddleFileError(f"{source} has no value for {variable}, which {program} needs.")
        if value is not None and not fits(variable, value.dtype, value.shape):
            raise PaddleFileError(f"{source} gives {value.dtype}{list(value.shape)} for {variable} of {program}.")
    return {
        variable.name: values[variable.name] for variable in translation.description.stored if variable.name in values
    }


def weights_summary(translation: Translation) -> str:
    """Where the weights would come from. A parameter file is checked, but its values are not read."""
    stored, file = translation.description.stored, parameter_file(translation.description.path)
    if file.exists():
        tensors = read_parameters(file, stored, skip_data=True).values()
        return f"{len(tensors)} tensors, {sum(x.numel() for x in tensors):,} values, in {shown(file.name)}"
    if not translation.state:
        return "none"
    if startup := _startup_file(translation):
        return f"{len(stored)} tensors, made by {startup.name}"
    return f"{len(stored)} tensors, but {shown(file.name)} is missing"


def load(
    path: str | os.PathLike[str],
    *,
    fetch: str | Sequence[str] | None = None,
    state: Mapping[str, Any] | None = None,
    rings: Mapping[int, Sequence[int]] | None = None,
) -> Model:
    """Load a Paddle model as an `nn.Module`. Each rank that needs it loads it on its own.

    Args:
        path: The model's prefix, its program (.pdmodel or .json), its parameter file, or their folder.
        fetch: The variables to return in place of the program's outputs.
        state: Weights by name, in place of the parameter file.
        rings: The global ranks behind each `ring_id`. Ring 0 defaults to the whole job.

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
    translation = Translation(description, [fetch] if isinstance(fetch, str) else fetch, rings)
    translation.check()
    return Model(translation, _state(translation, state))
