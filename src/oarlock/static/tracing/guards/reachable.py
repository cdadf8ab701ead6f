"""Guards, as in TorchDynamo: a trace is reused only while the Python state that its function can reach is unchanged.

The walk follows closures, the globals that the user's code names, attributes and containers. Checking is a comparison
of identities, which takes a fraction of a millisecond for a model and its optimizer. It stops at libraries' globals and
at the insides of torch's and Python's own objects: `executed` adds those, if code that reads them runs.
"""

import argparse
import array
import collections
import contextlib
import contextvars
import ctypes
import functools
import gc
import importlib.util
import io
import itertools
import mmap
import operator
import os
import random
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from oarlock import _torch
from oarlock.static.tracing.guards.bytecode import OPAQUE_PACKAGES, imports_of, is_users, is_users_code, names_of
from oarlock.tensor import DistTensor
from oarlock.tensor.local import attribute_names, shard_of, shard_reader

MAX_HASHED_BYTES = 1 << 29
"""Hashing a larger array at each call would take longer than tracing again."""
VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, range, np.generic)
_GUARDED_TYPES: tuple[type, ...] = (
    nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.autocast,
)
_GUARDED_TYPES += (torch.distributions.Distribution, torch.distributions.Transform)
_NAMESPACES: tuple[type, ...] = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_NAMESPACES += (collections.ChainMap,)
_BUFFERS: Any = (np.ndarray, bytearray, array.array, memoryview, mmap.mmap, ctypes.Array, ctypes.c_int.__base__)
# Their state changes at each step, and no value in a trace depends on it.
_NEVER_GUARDED = ("oarlock", "logging", "torch.amp")
_BY_STRING = frozenset({"getattr", "hasattr", "vars", "__dict__"})
_ABSENT = object()
_chain = itertools.chain.from_iterable


class Globals(NamedTuple):
    """As a root, the globals that some code names, in whichever module they are."""

    code: types.CodeType
    namespace: dict[str, Any]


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
    def __init__(self, roots: Iterable[tuple[str, Any]], first: "Guards | None" = None) -> None:
        """With `first`, these add to it while its trace runs."""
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
        self.opaque: list[tuple[str, Any]] = first.opaque if first else []
        """Objects of torch and of Python, of which only the attributes that code names are guarded so far."""
        self._first = first
        self._later: list[Guards] = []
        self._seen: dict[int, Any] = {}
        self._visited: dict[int, Any] = first._visited if first else {}
        self._containers: list[tuple[str, Any, Any]] = []
        self._slots: list[_Slot] = []
        self._probes: list[tuple[str, Callable[[], Any], Any]] = []
        self._metadata: list[tuple] = []
        self._fast_check: Callable[[], bool] | None = None
        self._python_modules: list[tuple[str, Any, set[str]]] = first._python_modules if first else []
        self._undo: list[Callable[[], None]] = []
        self._pending = collections.deque([*roots, *(("a global hook", h) for h in _torch.modules.global_hooks())])
        while self._pending:
            label, value = self._pending.popleft()
            if not issubclass(type(value), VALUES) and id(value) not in self._visited:
                self._seen[id(value)] = self._visited[id(value)] = value
                with contextlib.suppress(ReferenceError):  # a weak proxy of something that is gone
                    self._visit(label, value)
            if not self._pending:
                self._visit_modules()
        self._dicts = [found for _, found, copy in self._containers if copy and isinstance(found, dict)]
        self._filled = [found for _, found, copy in self._containers if copy]
        self._all = [found for _, found, _ in self._containers]
        self._lengths, self._items = list(map(len, self._all)), self._present_items()

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._seen

    def extend(self, roots: Iterable[tuple[str, Any]]) -> None:
        """Guard what code that is about to run can reach. It is too late to make inputs of what that holds."""
        later = Guards(roots, self)
        self.unguardable = self.unguardable or later.unguardable
        if later.optimizers or later.dist_tensors or later.generators:
            self.unguardable = "it reaches an optimizer, a DistTensor or a generator only through a library's state"
        if later._containers or later._slots or later._probes:
            self._later.append(later)

    def add_probe(self, label: str, probe: Callable[[], Any]) -> None:
        """Guard whatever changes the result of `probe`."""
        self._probes.append((label, probe, probe()))

    def add_tensor(self, tensor: Tensor) -> None:
        self._seen[id(tensor)] = tensor
        self.tensors.append(tensor)
        self._metadata.append(metadata(tensor))

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, Globals):
            self._visit_globals(*value)
        elif isinstance(value, Tensor):
            self._visit_tensor(self.labels.setdefault(id(value), label), value)
        elif isinstance(value, dict | list | set | collections.deque):
            self._visit_container(label, value)
            if hasattr(value, "__dict__") and type(value) is not collections.OrderedDict:
                self._pending += [(label, vars(value)), (label, type(value))]
        elif isinstance(value, tuple | frozenset):
            self._pending += ((f"{label}.{i}", item) for i, item in enumerate(value) if type(item) not in VALUES)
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
            self._visit_class(value)
        elif isinstance(value, torch.Generator):
            self.generators.append(value)
        elif isinstance(value, _BUFFERS):
            self._visit_buffer(label, value)
        elif isinstance(value, weakref.ref):
            self._pending.append((label, value()))
        elif isinstance(value, contextvars.ContextVar):
            self._follow(_Slot(label, functools.partial(value.get, None), lambda _: None), frozenset())
        elif probe := _generator_probe(value):
            self.add_probe(label, probe)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.unguardable = f"it may draw from the iterator {label}"
        elif not isinstance(value, types.ModuleType):
            self._visit_object(label, value)
        elif is_users(value):
            self._python_modules.append((label, value, set()))

    def _visit_class(self, kind: type) -> None:
        self._pending += (("a base class", base) for base in kind.__bases__)
        entries = vars(kind)
        if is_users(kind):
            for name in entries.keys() - {"__dict__", "__weakref__", "__annotations__", "__init__"}:
                read, write = functools.partial(entries.get, name), functools.partial(setattr, kind, name)
                self._follow(_Slot(f"{kind.__name__}.{name}", read, write), frozenset())
        elif _package(kind) != "oarlock" and _package(kind) not in sys.stdlib_module_names:
            # Libraries' classes are many and large, so they get one quick comparison each.
            values = list(entries.values())
            self.add_probe(f"the class {kind.__name__}", functools.partial(_identical, entries.values(), values))
            public = [(name, value) for name, value in entries.items() if not name.startswith("__")]
            self._pending += ((f"{kind.__name__}.{n}", x) for n, x in public if isinstance(x, dict | list | set))

    def _visit_buffer(self, label: str, value: Any) -> None:
        self._pending.append((label, getattr(value, "__dict__", None)))  # such as a masked array's mask
        if (elements := _as_array(value)).nbytes > MAX_HASHED_BYTES:
            self.unguardable = f"it may read {label}, which is too large to check (pass in the part that it reads)"
        elif elements.dtype.hasobject:
            self._follow(_Slot(label, lambda: tuple(value.flat), lambda _: None), frozenset())
        else:
            self.add_probe(label, functools.partial(_digest, value))

    def _visit_modules(self) -> None:
        """Any of the code may read a module that is an argument or an attribute, or an opaque object's attributes."""
        for label, module, guarded in self._python_modules:
            for name in sorted((self.code_names & vars(module).keys()) - guarded):
                guarded.add(name)
                self._entry(f"{label}.{name}", vars(module), name)
            if isinstance(module, types.ModuleType) and self.code_names & _BY_STRING:
                self._visit_namespace(label, vars(module))

    def _visit_namespace(self, label: str, namespace: dict[str, Any]) -> None:
        """A module's, of which code may look up any name. The functions that run are guarded as they start."""
        if id(namespace) not in self._visited:
            self._visited[id(namespace)] = namespace
            self._containers.append((label, namespace, dict(namespace)))
            data = [item for item in namespace.items() if not (item[0].startswith("__") or callable(item[1]))]
            self._pending += ((f"{label}.{n}", x) for n, x in data if not isinstance(x, types.ModuleType))

    def _visit_tensor(self, label: str, tensor: Tensor) -> None:
        if isinstance(tensor, DistTensor):
            self.dist_tensors.append(tensor)
            self.labels[id(shard_of(tensor))] = label
            self._slots.append(_Slot(label, shard_reader(tensor), lambda _: None))
            self._pending.append((label, shard_of(tensor)))
            self.add_probe(f"the attributes of {label}", functools.partial(attribute_names, tensor))
            for name in sorted(attribute_names(tensor)):
                self._entry(f"{label}.{name}", vars(tensor), name)
            return
        self._pending.append((label, vars(tensor)))
        if self._first is None:  # a later one is guarded when an operation uses it
            self.add_tensor(tensor)
            self._pending += ((f"a hook of {label}", hooks) for hooks in _torch.autograd.saved_hooks(tensor))

    def _visit_container(self, label: str, value: Any) -> None:
        copy = dict(value) if isinstance(value, dict) else list(value)
        self._containers.append((label, value, copy))
        for key, item in copy.items() if isinstance(copy, dict) else enumerate(copy):
            if type(item) not in VALUES:
                key = self.labels.get(id(key), "tensor") if isinstance(key, Tensor) else key
                self._pending.append((label if key in _torch.modules.TABLE_NAMES else f"{label}.{key}", item))

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        names = names_of(code)[0] if is_users_code(code) else frozenset()
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._attribute(name, cell, "cell_contents", names)
        self._pending += [("a default", function.__defaults__), ("a default", function.__kwdefaults__)]
        if is_users_code(code):
            self._pending.append((function.__name__, vars(function)))
            self._visit_globals(code, function.__globals__)

    def _visit_globals(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        names, used = names_of(code)
        self.code_names |= names
        for name in sorted(used & namespace.keys()):
            self._entry(name, namespace, name, names)
        if "globals" in used and is_users_code(code):
            self._visit_namespace("globals()", namespace)
        package = namespace.get("__package__")
        for name in sorted(name for name in imports_of(code) if package or not name.startswith(".")):
            self._entry(name, sys.modules, importlib.util.resolve_name(name, package), names)

    def _entry(self, label: str, owner: dict, key: Any, names: frozenset[str] = frozenset()) -> None:
        self._follow(
            _Slot(label, functools.partial(owner.get, key, _ABSENT), functools.partial(owner.__setitem__, key)), names
        )

    def _attribute(self, label: str, owner: Any, name: str, names: frozenset[str] = frozenset()) -> None:
        read = functools.partial(getattr, owner, name, _ABSENT)
        try:
            self._follow(_Slot(label, read, functools.partial(setattr, owner, name)), names)
        except ValueError:  # a variable that has not been assigned yet
            self.unguardable = f"{label} has no value yet"

    def _follow(self, slot: _Slot, names: frozenset[str]) -> None:
        if slot.value is _torch.compiler.is_compiling_for_libraries:  # which is there only during a trace
            return
        self._slots.append(slot)
        if not (names and isinstance(module := slot.value, types.ModuleType)):
            self._pending.append((slot.label, slot.value))
        elif is_users(module) or (self._first and not module.__name__.startswith("oarlock")):
            for name in sorted(names & vars(module).keys()):
                self._entry(f"{slot.label}.{name}", vars(module), name, names - {name})
            if names & _BY_STRING and is_users(module):
                self._visit_namespace(slot.label, vars(module))

    def _visit_object(self, label: str, value: Any) -> None:
        kind = type(value)
        if isinstance(value, torch.amp.GradScaler):
            # A guard on it would mean a new trace after each update().
            self._undo.append(_torch.optim.scaler_restorer(value))
        attributes = getattr(value, "__dict__", None)
        if not isinstance(value, _GUARDED_TYPES + _NAMESPACES) and _package(kind) in OPAQUE_PACKAGES:
            if attributes and "__wrapped__" in attributes:
                self._pending.append((label, attributes["__wrapped__"]))
                for name in [name for name in attributes if not name.startswith("_")]:
                    self._entry(f"{label}.{name}", attributes, name)
                if hasattr(kind, "cache_clear") and is_users(value):
                    for cache in (x.values() for x in gc.get_referents(value) if type(x) is dict):
                        self.add_probe(f"the cache of {label}", functools.partial(_identical, cache, list(cache)))
            elif kind.__module__.startswith(_NEVER_GUARDED) or value is os.environ:
                pass
            elif not isinstance(attributes, dict):
                self._pending += ((label, inner) for inner in gc.get_referents(value))
            else:
                self._python_modules.append((label, value, set()))
                self.opaque.append((label, value))
            return
        if isinstance(value, nn.Module):
            for name, tensor in (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)):
                self.labels[id(tensor)] = f"{label}.{name}".removeprefix("self.")
        if isinstance(value, torch.optim.Optimizer):
            self._visit_optimizer(label, value)
        # The collector also knows what an object of a compiled class holds.
        self._pending += ((label, inner) for inner in (attributes, kind, *gc.get_referents(value)))
        for name, member in _chain(vars(base).items() for base in kind.__mro__):
            if isinstance(member, types.MemberDescriptorType) and not name.startswith("__"):
                self._attribute(f"{label}.{name}", value, name)

    def _visit_optimizer(self, label: str, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers.append(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            self._seen[id(group)] = self._visited[id(group)] = group
            for key, value in group.items():
                name = f"{label}.param_groups.{number}.{key}"
                if is_hyperparameter(value):
                    self.add_probe(name, functools.partial(lambda g, k: is_hyperparameter(g.get(k)), group, key))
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
        changed = next((label for label, probe, value in self._probes if probe() != value), None)
        return changed or next(filter(None, map(Guards.difference, self._later)), None)

    def _changed_value(self) -> str | None:
        for label, found, copy in self._containers:
            if not all(map(_same, found, copy)):
                return label
            for key, value in copy.items() if isinstance(copy, dict) else ():
                if not _same(found[key], value):
                    return f"{label}.{key}" if isinstance(key, str | int) else label
        return next((slot.label for slot in self._slots if not _same(slot.read(), slot.value)), None)

    def restore(self) -> None:
        """Undo what a trace that will never run did to containers and variables."""
        for later in reversed(self._later):
            later.restore()
        for _, found, copy in self._containers:
            if len(found) != len(copy) or not all(map(operator.is_, _flat(found), _flat(copy))):
                found.clear()
                (found.update if isinstance(found, dict | set) else found.extend)(copy)
        for slot in self._slots:
            if slot.read() is not slot.value and slot.value is not _ABSENT:
                slot.write(slot.value)
        for undo in self._undo:
            undo()


def _identical(items: Collection, others: Collection) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _as_array(buffer: Any) -> np.ndarray:
    try:
        return np.asarray(buffer) if isinstance(buffer, np.ndarray) else np.asarray(memoryview(buffer))
    except ValueError:  # it is closed
        return np.empty(0)


def _digest(buffer: Any) -> tuple:
    elements = _as_array(buffer)
    return elements.shape, elements.dtype, xxhash.xxh3_64_intdigest(elements.ravel().view(np.uint8).data)


def _flat(container: Any) -> Iterable[Any]:
    return _chain(container.items()) if isinstance(container, dict) else container


def _same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return isinstance(one, VALUES) and bool(one == other)


def _generator_probe(value: Any) -> Callable[[], Any] | None:
    """For a source of random numbers: a function whose result changes with each draw."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate
    if isinstance(value, np.random.Generator):
        return lambda: repr(value.bit_generator.state)
    return functools.partial(numpy_state, value) if isinstance(value, np.random.RandomState) else None


def numpy_state(source: Any) -> tuple:
    _, words, *position = source.get_state()
    return words.tobytes(), position
