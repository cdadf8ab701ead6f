"""Find writes to a meta tensor that its initialisers do not repeat, such as an `__init__` that zeroes a layer.

Two traces of them are left. A tensor's version counter has counted most. Those that it misses (through `.data`, by an
assignment, by a function that skips meta tensors, or before a copy) are looked for in the source of `__init__`.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from oarlock import _torch
from oarlock.checkpoint.state import stateful

_RESETS = (*_torch.modules.RESET_METHODS, "_init_weights")
_INITS = {name for name in vars(nn.init) if name.endswith("_") and not name.startswith("_")}
_METHODS = {"zero_", "fill_", "fill_diagonal_", "copy_", "mul_", "div_", "add_", "sub_", "clamp_", "erfinv_"}
_SKIP_META = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}
_TENSORS = {"weight", "bias"}


def takes(function: Any, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def resets_of(module: nn.Module) -> list[str]:
    """The names of its initialisers that take no argument."""
    # In `transformers`, `init_weights` applies `_init_weights` to all modules again.
    names = _RESETS if stateful.is_transformer(module) else (*_RESETS, "init_weights")
    return [name for name in names if takes(getattr(module, name, None))]


class _Write(NamedTuple):
    """A statement that writes to tensors below `self.<prefix>`: to those called `key`, or with None to any."""

    prefix: tuple[str, ...]
    key: str | None
    what: str
    """The function and its other arguments, or "=" for the assignment of a new tensor."""
    is_counted: bool
    where: str

    def reaches(self, path: tuple[str, ...]) -> bool:
        return path[: len(self.prefix)] == self.prefix and self.key in (None, path[-1])


class _Code(NamedTuple):
    built: list[_Write]
    """The writes of a class's `__init__`s."""
    repeated: list[_Write]
    """The writes of its initialisers."""
    called: set[str]
    """The initialisers that its `__init__`s call."""


class Reader:
    """Reads each class of one model once."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._code: dict[type, _Code] = {}

    def lost_write(self, name: str, built: int, repeated: int) -> str | None:
        """Where the tensor `name` got a value that would be lost.

        It counted `built` writes while the model was built, and counts `repeated` under the initialisers alone.
        """
        path = tuple(name.split("."))
        found: list[_Write] = []
        covered, calls, library, is_overwritten = set[str](), list[set[str]](), None, False
        for depth in range(len(path)):
            module = self._model.get_submodule(".".join(path[:depth]))
            if (package := _package(type(module))) == "torch":
                continue
            if type(module) not in self._code:
                self._code[type(module)] = _read(module)
            code, is_root = self._code[type(module)], stateful.is_transformer(module)
            library = package if is_root else library
            writes = [write for write in code.built if write.reaches(path[depth:])]
            # A `transformers` model initialises its own layers last, whatever their `__init__`s did.
            is_own = package == "transformers" or (package == library and not is_root)
            is_overwritten = is_own and (bool(writes or code.called) or depth == len(path) - 1)
            found += [] if is_own else writes
            covered |= {write.what for write in code.repeated if write.reaches(path[depth:]) and not is_root}
            calls += [code.called] * bool(code.called)
        # A subclass resets what its base has reset, and nested models each apply their `_init_weights`.
        runs_twice = len(calls) > 1 or any(called & set(_torch.modules.RESET_METHODS) for called in calls)
        if built > repeated and (found or not (runs_twice or is_overwritten)):
            return found[0].where if found else "outside its module's initialisers"
        for write in found:
            is_repeated = write.what in covered or (write.what == "=" and (bool(covered) or built > 0))
            if not is_repeated and not (write.is_counted and built):
                return write.where
        return None


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _read(module: nn.Module) -> _Code:
    kind = type(module)
    resets = {*resets_of(module), "_init_weights"}
    code, seen = _Code([], [], set()), set[Any]()
    for base in kind.__mro__:
        code.built.extend(_writes(vars(base).get("__init__"), kind, resets, code.called, seen))
    for base in kind.__mro__:
        for name in resets:
            code.repeated.extend(_writes(vars(base).get(name), kind, set(), set(), set()))
    return code


def _writes(function: Any, kind: type, resets: set[str], called: set[str], seen: set[Any]) -> Iterator[_Write]:
    """Those of a function, and of the methods and functions that it calls, except `resets`."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function) or _package(function) == "torch" or function in seen:
        return
    seen.add(function)
    tree, first_line = _parsed(function.__code__)
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Call | ast.Assign | ast.AugAssign)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    start = max((call.lineno for call in calls if _names(call.func)[-1] == "post_init"), default=0)
    loops_over_tensors = any(_names(call.func)[-1] in ("parameters", "named_parameters") for call in calls)
    for node in nodes:
        if node.lineno <= start:
            continue
        if write := _write(node, loops_over_tensors):
            yield write._replace(where=f"by {function.__qualname__}, line {first_line + node.lineno - 1}")
        elif isinstance(node, ast.Call):
            names = _names(node.args[0] if _names(node.func)[-1] == "apply" and node.args else node.func)
            if names[-1] in resets or names[-1] in _torch.modules.RESET_METHODS:
                called.add(names[-1])
            elif len(names) == 1 or names[:-1] == ["self"]:
                inner = function.__globals__.get(names[0]) if len(names) == 1 else getattr(kind, names[1], None)
                yield from _writes(inner, kind, resets, called, seen)


@functools.lru_cache(maxsize=256)
def _parsed(code: Any) -> tuple[ast.AST, int]:
    try:
        lines, first = inspect.getsourcelines(code)
        return ast.parse(textwrap.dedent("".join(lines))), first
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda in the middle of a statement
        return ast.Module([], []), 0


def _write(node: ast.Call | ast.Assign | ast.AugAssign, loops_over_tensors: bool) -> _Write | None:
    if isinstance(node, ast.Call):
        *owner, what = _names(node.func)
        if what in _INITS and owner[-1:] in ([], ["init"]) and node.args:
            target, others = _names(node.args[0]), node.args[1:]
        elif what in _INITS | _METHODS and owner:
            target, others = owner, node.args
        else:
            return None
        is_counted = what not in _SKIP_META and "data" not in target
        what += repr([ast.unparse(other) for other in (*others, *node.keywords)])
    else:
        left = node.targets[0] if isinstance(node, ast.Assign) else node.target
        target, what = _names(left), f"= {ast.unparse(node.value)}"
        is_counted = "data" not in target[1:]
        if is_counted and isinstance(node, ast.Assign) and isinstance(left, ast.Attribute):
            if not isinstance(node.value, ast.Call) or _names(node.value.func)[-1] != "Parameter":
                return None
            what, is_counted = "=", False
            if "empty" in ast.unparse(node.value) or len(target) == 2:
                return None  # a module makes its own parameter, and its initialiser gives the value
        elif isinstance(left, ast.Name) or not (_TENSORS | {"data"}) & set(target[1:]):
            return None
    path = [name for name in target[1:] if name not in ("data", "detach")]
    key = next((name for name in path if name in _TENSORS), None)
    if target[0] == "self" and path:
        return _Write(tuple(path[: path.index("[]")] if "[]" in path else path), key, what, is_counted, "")
    return _Write((), key, what, is_counted, "") if key or loops_over_tensors else None


def _names(node: ast.AST) -> list[str]:
    """`self.layers[-1].weight.detach()` gives self, layers, [], weight and detach."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(value, name):
            return [*_names(value), name]
        case ast.Subscript(value):
            return [*_names(value), "[]"]
        case ast.Call(function):
            return _names(function)
    return [""]
