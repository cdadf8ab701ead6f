"""Guards, as in TorchDynamo: a trace is reused only while the Python state that its function can reach is unchanged.

The walk follows closures, the globals that the user's code names, attributes and containers. Checking is a comparison
of identities, which takes a fraction of a millisecond for a model and its optimizer. An accumulator is a variable that
the function only adds to, such as a counter or a log, and needs no guard.
"""

import argparse
import collections
import dis
import functools
import importlib.util
import io
import itertools
import operator
import os
import random
import re
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oarlock import _torch
from oarlock.tensor import DistTensor
from oarlock.tensor.local import shard_of, shard_reader

MAX_ITEMS, MAX_ARRAY_BYTES = 20_000, 1 << 20
"""Of a larger container only the length is guarded, and of a larger array that is no argument only its identity."""
VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, range, np.generic)
_GUARDED_TYPES = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.autocast)
_NAMESPACES: tuple[type, ...] = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_NAMESPACES += (collections.ChainMap,)
_OPAQUE_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "oarlock"}
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[2]) + os.sep,
    "<frozen",
)
_ABSENT = object()
_chain = itertools.chain.from_iterable
# What follows the load of a variable in `n += 1`, `d["n"] += 1` and `seen.append(...)`.
_OPERAND = r"(LOAD_(CONST|SMALL_INT|ATTR)|COPY|BINARY_SUBSCR):\S* |BINARY_OP:\[] "
_ACCUMULATES = re.compile(rf"LOAD_(ATTR|METHOD):(append|add) |({_OPERAND})+BINARY_OP:\+= ")


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """All names in the code, the outer variables that it loads, and those of them that it does more than add to."""
    steps = list(dis.get_instructions(code))
    words = [f"{s.opname}:{s.argrepr if s.opname == 'BINARY_OP' else str(s.argval).replace(' ', '')} " for s in steps]
    names, used, read = set(code.co_names), set(), set()
    for i, step in enumerate(steps):
        loads = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
        used.update([step.argval] * (loads or step.opname == "STORE_GLOBAL"))
        replaces = step.opname in ("STORE_GLOBAL", "STORE_DEREF") and words[i - 1] != "BINARY_OP:+= "
        if replaces or (loads and not _ACCUMULATES.match("".join(words[i + 1 : i + 9]))):
            read.add(step.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for found, more in zip((names, used, read), _names(inner), strict=True):
                found.update(more)
    return frozenset(names), frozenset(used), frozenset(read)


@functools.lru_cache(maxsize=1024)
def _imports(code: types.CodeType) -> frozenset[str]:
    """The modules that the code imports as it runs, a relative one with its dots."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    own = {"." * steps[i - 2].argval + step.argval for i, step in enumerate(steps) if step.opname == "IMPORT_NAME"}
    return frozenset(own).union(*(_imports(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _is_users(thing: Any) -> bool:
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(thing.__module__)
    file = getattr(module, "__file__", None)
    return (
        not file.startswith(_LIBRARIES)
        if file
        else getattr(module, "__name__", "").split(".")[0] not in _OPAQUE_PACKAGES
    )


def is_hyperparameter(value: Any) -> bool:
    """Whether this entry of an optimizer's group is an input of the program, and so may change freely."""
    return isinstance(value, float) or (type(value) in (tuple, list) and {*map(type, value)} == {float})


def metadata(tensor: Tensor) -> tuple:
    """All that a trace may have read of a plain tensor, other than its elements."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return (tensor.layout,)
    found = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)
    if not tensor.is_leaf:
        return found
    hooks = tuple(_chain(_torch.autograd.saved_hooks(tensor))) if found[-1] else None
    return *found, hooks, None if tensor.grad is None else metadata(tensor.grad)


def _fast_check(tensors: list[Tensor]) -> Callable[[], bool] | None:
    """A faster way to see that the tensors' `metadata` are still what they are now. It may fail when they are."""
    leaves = [tensor for tensor in tensors if tensor.is_leaf]
    tracked = [tensor for tensor in leaves if tensor.requires_grad]

    def present() -> tuple[list[Tensor], list[Any]]:
        grads = [leaf.grad for leaf in leaves]
        hooks = [tuple(hooks or ()) for pair in map(_torch.autograd.hook_tables, tracked) for hooks in pair]
        return [*tensors, *[grad for grad in grads if grad is not None]], [hooks, [grad is None for grad in grads]]

    def check() -> bool:
        now = present()
        return now[1] == pattern and guard(*now[0])

    everything, pattern = present()
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in everything):
        return None
    guard = _torch.compiler.tensor_guard(everything)
    return check


class _Slot:
    """A variable, with how to read it and how to put a value back."""

    def __init__(self, label: str, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        self.label, self.read, self.write, self.value = label, read, write, read()


class Guards:
    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.tensors: list[Tensor] = []
        """Plain ones, shards among them."""
        self.dist_tensors: list[DistTensor] = []
        self.labels: dict[int, str] = {}
        self.optimizers: list[torch.optim.Optimizer] = []
        self.generators: list[torch.Generator] = []
        self.code_names: set[str] = set()
        self.unguardable: str | None = None
        self.pinned: dict[int, Tensor] = {}
        """Arguments that must be these very tensors, by position: they have hooks, or the function also names them."""
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[str, Any, Any]] = []
        self._slots: list[_Slot] = []
        self._probes: list[tuple[str, Callable[[], Any], Any]] = []
        self._metadata: list[tuple] = []
        self._accumulators: list[tuple[str, Any]] = []
        self._fast_check: Callable[[], bool] | None = None
        self._modules: list[tuple[str, types.ModuleType, set[str]]] = []
        self._undo: list[Callable[[], None]] = []
        self._pending = collections.deque([*roots, *(("a global hook", h) for h in _torch.modules.global_hooks())])
        self._roots = {id(value) for _, value in self._pending}
        while self._pending:
            label, value = self._pending.popleft()
            if not isinstance(value, VALUES) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(label, value)
            if not self._pending:
                self._visit_modules()
        self._dicts = [found for _, found, copy in self._containers if copy and isinstance(found, dict)]
        self._filled = [found for _, found, copy in self._containers if copy]
        self._all = [found for _, found, _ in self._containers]
        self._lengths, self._items = list(map(len, self._all)), self._present_items()

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._seen

    def add_tensor(self, tensor: Tensor) -> None:
        self._seen[id(tensor)] = tensor
        self.tensors.append(tensor)
        self._metadata.append(metadata(tensor))

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self._visit_tensor(self.labels.setdefault(id(value), label), value)
        elif isinstance(value, dict | list | set | collections.deque):
            self._visit_container(label, value)
        elif isinstance(value, tuple | frozenset):
            self._pending += ((f"{label}.{i}", item) for i, item in enumerate(itertools.islice(value, MAX_ITEMS)))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._pending += [("self", value.__self__), (label, value.__func__)]
        elif isinstance(value, types.BuiltinMethodType):
            self._pending.append((label, value.__self__))
        elif isinstance(value, functools.partial):
            self._pending += [(label, value.func), (label, value.args), (label, value.keywords)]
        elif isinstance(value, property | staticmethod | classmethod):
            self._pending.append((label, value.fget if isinstance(value, property) else value.__func__))
        elif isinstance(value, type):
            for base in filter(_is_users, value.__mro__):
                for name in vars(base).keys() - {"__dict__", "__weakref__", "__annotations__", "__init__"}:
                    self._attribute(f"{base.__name__}.{name}", base, name, vars(base).get)
        elif isinstance(value, torch.Generator):
            self.generators.append(value)
        elif probe := _probe(value, id(value) in self._roots):
            self._probes.append((label, probe, probe()))
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.unguardable = f"it may draw from the iterator {label}"
        elif not isinstance(value, types.ModuleType):
            self._visit_object(label, value)
        elif _is_users(value):
            self._modules.append((label, value, set()))

    def _visit_modules(self) -> None:
        """Any of the code may read a module that is an argument or an attribute, such as one of settings."""
        for label, module, guarded in self._modules:
            for name in sorted((self.code_names & vars(module).keys()) - guarded):
                guarded.add(name)
                self._entry(f"{label}.{name}", vars(module), name)

    def _visit_tensor(self, label: str, tensor: Tensor) -> None:
        if isinstance(tensor, DistTensor):
            self.dist_tensors.append(tensor)
            self.labels[id(shard_of(tensor))] = label
            self._slots.append(_Slot(label, shard_reader(tensor), lambda _: None))
            self._pending.append((label, shard_of(tensor)))
        else:
            self.add_tensor(tensor)
            self._pending += ((f"a hook of {label}", hooks) for hooks in _torch.autograd.saved_hooks(tensor))

    def _visit_container(self, label: str, value: Any) -> None:
        copy = None if len(value) > MAX_ITEMS else dict(value) if isinstance(value, dict) else list(value)
        self._containers.append((label, value, copy))
        for key, item in copy.items() if isinstance(copy, dict) else enumerate(copy or ()):
            if isinstance(key, Tensor):
                key = self.labels.get(id(key), "tensor")
            self._pending.append((label if key in _torch.modules.TABLE_NAMES else f"{label}.{key}", item))

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        own = not code.co_filename.startswith(_LIBRARIES)
        names, used, read = _names(code) if own else (frozenset(), frozenset(), frozenset(code.co_freevars))
        self.code_names |= names
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name in read or not self._is_accumulator(name, _contents(cell)):
                self._attribute(name, cell, "cell_contents", names=names)
        self._pending += [("a default", function.__defaults__), ("a default", function.__kwdefaults__)]
        for name in sorted(used & names & function.__globals__.keys()):
            if name in read or not self._is_accumulator(name, function.__globals__[name]):
                self._entry(name, function.__globals__, name, names)
        if own:
            self._pending.append((function.__name__, vars(function)))
            package = function.__globals__.get("__package__")
            for name in sorted(name for name in _imports(code) if package or not name.startswith(".")):
                self._entry(name, sys.modules, importlib.util.resolve_name(name, package), names)

    def _is_accumulator(self, name: str, value: Any) -> bool:
        """Whether a variable that the function only adds to may go unguarded, as what it prints does."""
        if not isinstance(value, int | list | set | dict | collections.deque) or _holds_tensors(value):
            return False
        self._accumulators.append((name, value))
        return True

    def accumulator_with_tensors(self) -> str | None:
        return next((name for name, value in self._accumulators if _holds_tensors(value)), None)

    def _entry(self, label: str, owner: dict, key: Any, names: frozenset[str] = frozenset()) -> None:
        self._follow(
            _Slot(label, functools.partial(owner.get, key, _ABSENT), functools.partial(owner.__setitem__, key)), names
        )

    def _attribute(
        self, label: str, owner: Any, name: str, get: Any = None, names: frozenset[str] = frozenset()
    ) -> None:
        read = functools.partial(get, name) if get else functools.partial(getattr, owner, name, _ABSENT)
        try:
            self._follow(_Slot(label, read, functools.partial(setattr, owner, name)), names)
        except ValueError:  # a variable that has not been assigned yet
            self.unguardable = f"{label} has no value yet"

    def _follow(self, slot: _Slot, names: frozenset[str]) -> None:
        self._slots.append(slot)
        if not (names and isinstance(module := slot.value, types.ModuleType)):
            self._pending.append((slot.label, slot.value))
        elif _is_users(module):
            for name in sorted(names & vars(module).keys()):
                self._entry(f"{slot.label}.{name}", vars(module), name, names - {name})

    def _visit_object(self, label: str, value: Any) -> None:
        kind = type(value)
        if isinstance(value, torch.amp.GradScaler):
            # A guard on it would mean a new trace after each update().
            self._undo.append(_torch.optim.scaler_restorer(value))
        if (
            not isinstance(value, _GUARDED_TYPES + _NAMESPACES)
            and kind.__module__.partition(".")[0] in _OPAQUE_PACKAGES
        ):
            if "__wrapped__" in (attributes := getattr(value, "__dict__", {})):
                self._pending.append((label, attributes["__wrapped__"]))
                for name in [name for name in attributes if not name.startswith("_")]:
                    self._entry(f"{label}.{name}", attributes, name)
            return
        if isinstance(value, nn.Module):
            for name, tensor in (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)):
                self.labels[id(tensor)] = f"{label}.{name}".removeprefix("self.")
        if isinstance(value, torch.optim.Optimizer):
            self._visit_optimizer(label, value)
        self._pending += [(label, getattr(value, "__dict__", None)), (label, kind)]
        for name, member in _chain(vars(base).items() for base in kind.__mro__):
            if isinstance(member, types.MemberDescriptorType) and not name.startswith("__"):
                self._attribute(f"{label}.{name}", value, name)

    def _visit_optimizer(self, label: str, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers.append(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            self._seen[id(group)] = group
            for key, value in group.items():
                name = f"{label}.param_groups.{number}.{key}"
                if is_hyperparameter(value):
                    self._probes.append(
                        (name, functools.partial(lambda g, k: is_hyperparameter(g.get(k)), group, key), True)
                    )
                else:
                    self._entry(name, group, key)

    def _present_items(self) -> list[Any]:
        return [*_chain(self._filled), *_chain(map(dict.values, self._dicts)), *[slot.read() for slot in self._slots]]

    def difference(self) -> str | None:
        """The name of something that is no longer as it was."""
        lengths = list(map(len, self._all))
        if lengths != self._lengths:
            return next(c[0] for c, a, b in zip(self._containers, lengths, self._lengths, strict=True) if a != b)
        if not all(map(operator.is_, items := self._present_items(), self._items)):
            if name := self._changed_value():
                return name
            self._items = items
        if not (self._fast_check and self._fast_check()):
            for tensor, known in zip(self.tensors, self._metadata, strict=True):
                if metadata(tensor) != known:
                    return f"the shape, dtype, hooks or gradient of {self.labels.get(id(tensor), 'a tensor')}"
            self._fast_check = _fast_check(self.tensors)
        return next((label for label, probe, value in self._probes if probe() != value), None)

    def _changed_value(self) -> str | None:
        for label, found, copy in self._containers:
            if not all(map(_same, found, copy or ())):
                return label
            for key, value in copy.items() if isinstance(copy, dict) else ():
                if not _same(found[key], value):
                    return f"{label}.{key}" if isinstance(key, str | int) else label
        return next((slot.label for slot in self._slots if not _same(slot.read(), slot.value)), None)

    def restore(self) -> None:
        """Undo what a trace that will never run did to containers and variables."""
        for _, found, copy in self._containers:
            unchanged = copy is None or (len(found) == len(copy) and all(map(operator.is_, _flat(found), _flat(copy))))
            if not unchanged:
                found.clear()
                (found.update if isinstance(found, dict | set) else found.extend)(copy)
        for slot in self._slots:
            if slot.read() is not slot.value and slot.value is not _ABSENT:
                slot.write(slot.value)
        for undo in self._undo:
            undo()


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _holds_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in _torch.tree.flatten(value)[0])


def _flat(container: Any) -> Iterable[Any]:
    return _chain(container.items()) if isinstance(container, dict) else container


def _same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return isinstance(one, VALUES) and bool(one == other)


def _probe(value: Any, any_size: bool) -> Callable[[], Any] | None:
    """For what changes on the inside: a function whose result changes with it."""
    if isinstance(value, np.ndarray):
        return lambda: (value.shape, (any_size or value.nbytes <= MAX_ARRAY_BYTES) and zlib.crc32(value.tobytes()))
    if isinstance(value, random.Random):
        return value.getstate
    if isinstance(value, np.random.Generator):
        return lambda: repr(value.bit_generator.state)
    return functools.partial(numpy_state, value) if isinstance(value, np.random.RandomState) else None


def numpy_state(source: Any) -> tuple:
    _, words, *position = source.get_state()
    return words.tobytes(), position
