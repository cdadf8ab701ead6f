"""What a Paddle program file says, in one form for both formats. Nothing here is executable."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from oarlock.errors import OarlockError

MAX_BLOCK_DEPTH = 32
MAX_RANK = 9

# The legacy format gives a dtype by number, and PIR by name.
_DTYPES = "0 bool,1 int16,2 int32,3 int64,4 float16,5 float32,6 float64,20 uint8,21 int8,22 bfloat16,23 complex64"
DTYPES: dict[int | str, torch.dtype] = {
    key: getattr(torch, name)
    for number, name in map(str.split, f"{_DTYPES},24 complex128".split(","))
    for key in (int(number), name)
}


class PaddleFileError(OarlockError, ValueError):
    """A Paddle file is missing or damaged, or does not go with the others."""


class FeedError(OarlockError, ValueError):
    """The inputs of a call do not fit the model."""


def shown(value: object) -> str:
    """Text from a file, made short and safe to print."""
    text = value if isinstance(value, str) and value.isprintable() else repr(value)
    return text if len(text) <= 120 else text[:117] + "..."


def offsets_name(variable: str) -> str:
    """The name under which a variable's sequence offsets (LoD) are kept."""
    return f"{variable}@offsets"


@dataclass
class Variable:
    name: str
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()  # -1 is a size that varies
    lod_level: int = 0
    persistable: bool = False
    is_parameter: bool = False
    stop_gradient: bool = False
    is_data: bool = False

    def __str__(self) -> str:
        sizes = ", ".join("?" if size < 0 else str(size) for size in self.shape)
        kind = f"{str(self.dtype).removeprefix('torch.')}[{sizes}]" if self.dtype else "any"
        return f"{shown(self.name)}: {kind}{' with LoD' if self.lod_level else ''}"


@dataclass
class Op:
    """A slot holds the names of variables. PIR's slots are called "0", "1" and so on."""

    type: str
    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]
    attrs: dict[str, Any] = field(default_factory=dict)
    blocks: list["Block"] = field(default_factory=list)

    @property
    def reads(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names]

    @property
    def writes(self) -> list[str]:
        return [name for names in self.outputs.values() for name in names]


@dataclass
class Block:
    ops: list[Op]
    args: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)


def walk(ops: list[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        for block in op.blocks:
            yield from walk(block.ops)


@dataclass
class Description:
    """`feeds` and `fetches` are None for a program that does not mark them."""

    path: Path
    pir: bool
    format: str
    version: int  # of the Paddle that wrote it, as in 2006002
    variables: dict[str, Variable]
    ops: list[Op]
    feeds: list[str] | None
    fetches: list[str] | None
    saved: frozenset[str] = frozenset()  # the stored variables whose values were beside the program when it was read
    tables_beside: int = 0  # how many sparse tables fleet saved with it

    @property
    def stored(self) -> list[Variable]:
        """The variables of the parameter file, in its order."""
        return [self.variables[name] for name in sorted(self.variables) if self.variables[name].persistable]
