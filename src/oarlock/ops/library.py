"""Register declarations with torch, and connect each to the implementation that another package binds."""

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from oarlock.ops import autograd
from oarlock.ops.declaration import NAMESPACE, Argument, Declaration, Legacy, RegistryError
from oarlock.ops.infer import empty_outputs
from oarlock.ops.validator import check_implementation

Function = TypeVar("Function", bound=Callable[..., Any])


def _torch_schema(op: Declaration) -> str:
    def spelled(argument: Argument) -> str:
        if op.inplace and argument.name == op.inplace.writes:
            return f"Tensor(a!) {argument.name}"
        if argument.type == "str[]" and isinstance(argument.default, tuple):
            # torch's grammar has no default for a list of strings; Declaration.named puts ours back.
            return f"str[]? {argument.name}=None"
        return str(argument)

    return f"{op.name}({', '.join(map(spelled, op.args))}) -> ({', '.join(output.type for output in op.returns)})"


class Registry(Mapping[str, Declaration]):
    """Declarations by name. Making one defines `torch.ops.<namespace>.<name>` for each."""

    def __init__(self, declarations: Mapping[str, Declaration], namespace: str = NAMESPACE) -> None:
        self._declarations = dict(declarations)
        self._implementations: dict[str, Callable[..., Any]] = {}
        self._library = torch.library.Library(namespace, "FRAGMENT")
        self.operators: dict[str, Any] = {}
        self.legacy: dict[str, tuple[Declaration, Legacy]] = {
            alias.name: (op, alias) for op in declarations.values() for alias in op.legacy
        }
        for op in declarations.values():
            self._define(op, namespace)

    def __getitem__(self, name: str) -> Declaration:
        return self._declarations[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._declarations)

    def __len__(self) -> int:
        return len(self._declarations)

    def implements(self, name: str) -> Callable[[Function], Function]:
        """Decorate the function that runs the operator. It returns new, contiguous tensors, never its arguments."""
        if name not in self:
            raise RegistryError(f"ops.yaml has no entry {name}. Declare it before binding an implementation.")

        def bind(function: Function) -> Function:
            check_implementation(self[name], function)
            self._implementations[name] = function
            return function

        return bind

    def implementation(self, name: str) -> Callable[..., Any]:
        """The bound function itself, which skips torch's dispatcher and autograd."""
        if name not in self._implementations and (provider := self[name].provider):
            importlib.import_module(provider)
        if name not in self._implementations:
            raise RegistryError(f"ops.yaml, entry {name}: no implementation is bound. Name its module as provider.")
        return self._implementations[name]

    def _run(self, op: Declaration, *args: Any) -> Any:
        values = op.named(*args)
        result = self.implementation(op.name)(*values.values())
        if op.inplace:
            # A write through shared memory is invisible to autograd's check of saved tensors.
            torch.autograd.graph.increment_version(values[op.inplace.writes])
        return result

    def _define(self, op: Declaration, namespace: str) -> None:
        library = self._library
        library.define(_torch_schema(op), tags=(torch.Tag.pt2_compliant_tag,))
        operator = self.operators[op.name] = getattr(getattr(torch.ops, namespace), op.name).default
        library.impl(op.name, functools.partial(self._run, op), "CompositeExplicitAutograd")
        torch.library.register_fake(operator, functools.partial(empty_outputs, op), lib=library)
        if op.inplace:
            library.impl(op.name, autograd.in_place(op, op.inplace.writes, op.inplace.of, self.operators), "Autograd")
        elif op.returns:
            library.impl(op.name, autograd.differentiable(op, self, self.operators), "Autograd")
        else:
            library.impl(op.name, functools.partial(autograd.below_autograd, operator), "Autograd")
        if op.effects:
            torch.fx.node.has_side_effect(operator)
