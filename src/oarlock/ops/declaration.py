"""What an entry of ops.yaml says, as immutable values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import torch

from oarlock.errors import OarlockError

NAMESPACE = "oarlock"
REQUIRED = Parameter.empty
EFFECTS = {
    "communicates": "Other ranks wait for the call, so it is never dropped, and calls keep their order.",
    "reads_table": "Reads a sparse table, so it never moves past a write to one.",
    "writes_table": "Changes a sparse table, so it is never dropped or reordered.",
}


class RegistryError(OarlockError, ValueError):
    """A declaration, an implementation or a call disagrees with the operator registry."""


@dataclass(frozen=True)
class Argument:
    """An argument or an output. A default that is a list is held as a tuple."""

    name: str
    type: str
    default: Any = REQUIRED

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("Tensor")

    @property
    def is_list(self) -> bool:
        return self.type.endswith("[]")

    def __str__(self) -> str:
        if self.default is REQUIRED:
            return f"{self.type} {self.name}"
        if isinstance(self.default, str):
            return f'{self.type} {self.name}="{self.default}"'
        return f"{self.type} {self.name}={list(self.default) if isinstance(self.default, tuple) else self.default}"


@dataclass(frozen=True)
class Inference:
    """One output: like the argument `like` (item by item for a list), with the stated differences."""

    like: str
    shape: str | None = None
    append: str | None = None
    dtype: torch.dtype | None = None
    lod: str | None = None


@dataclass(frozen=True)
class Backward:
    """`args` maps every argument of the operator `op` to a forward argument, an output, or `<output>_grad`."""

    op: str
    args: Mapping[str, str]
    gives: tuple[str, ...]
    only: Mapping[str, Sequence[Any]]
    always: bool


@dataclass(frozen=True)
class InPlace:
    """The operator stores in its argument `writes` what the operator `of` returns."""

    writes: str
    of: str


@dataclass(frozen=True)
class Legacy:
    """A Paddle operator. Each mapping goes from our name to Paddle's; `fixed` holds values that its name implies."""

    name: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    attrs: Mapping[str, str]
    fixed: Mapping[str, Any]


@dataclass(frozen=True)
class Declaration:
    """One operator of ops.yaml, as `ol.ops.registry[name]` gives it. Any process may read it, alone.

    Args:
        name: the operator is `torch.ops.oarlock.<name>`.
        doc: what it does.
        args: its arguments, in order.
        returns: its outputs.
        effects: keys of `EFFECTS`.
        infer: for each output, how its shape and dtype follow from the arguments.
        backward: the operator that gives its gradients, if any.
        inplace: the argument that it overwrites and its out-of-place form, if any.
        legacy: the Paddle operators that translate to it.
        provider: the module that binds its implementation.

    >>> print(ol.ops.registry["broadcast"])
    broadcast(Tensor x, int[] group, int src) -> (Tensor out)
    """

    name: str
    doc: str
    args: tuple[Argument, ...]
    returns: tuple[Argument, ...]
    effects: tuple[str, ...]
    infer: Mapping[str, Inference]
    backward: Backward | None
    inplace: InPlace | None
    legacy: tuple[Legacy, ...]
    provider: str | None

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.args))}) -> ({', '.join(map(str, self.returns))})"

    def named(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The arguments of a call by name, in the declared order, with defaults filled in."""
        given = {**{argument.name: value for argument, value in zip(self.args, args, strict=False)}, **kwargs}
        values = {}
        for argument in self.args:
            value = given.get(argument.name)
            if value is None and argument.default is not REQUIRED:
                value = list(argument.default) if isinstance(argument.default, tuple) else argument.default
            values[argument.name] = value
        return values
