"""Note each write to a meta tensor, of which torch keeps no trace, so that `materialize` knows what would be lost.

A program may build its model before its first call of oarlock, so every `import torch` runs `watch`. The kernels that
take the notes come with the first meta tensor that a module is given. They sit at the AutogradMeta dispatch key, which
neither real nor fake tensors have. Notes belong to the storage, so views and `.data` share them.
"""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_C: Any = torch._C
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OARLOCK = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SKIP_META = ("trunc_normal_", "orthogonal_", "dirac_", "sparse_")
"""The functions of `nn.init` that return at once for a meta tensor."""
_COPIES = ("aten::clone", "aten::_to_copy", "aten::constant_pad_nd")
"""`transformers` pads a tied head's bias, mostly by nothing."""
_OVERWRITES = {*_SKIP_META, "=", "fill_", "copy_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_"}


class Write(NamedTuple):
    name: str
    """The operator, or "=" for a tensor that replaced another in a module. "new" and "moved" change no value."""
    arguments: tuple[Any, ...]
    """With the part that it writes to, if that is not all."""
    overwrites: bool
    """Whether nothing is left of the earlier values."""
    where: str
    """The innermost line outside torch."""
    callers: frozenset[str] = frozenset()
    """The names of the functions on the stack. Those of torch start with "torch."."""
    unfinished: frozenset[type] = frozenset()
    """The classes whose `__init__` was running, and had not reached the `post_init` of `transformers`."""
    numel: int = 0
    """That of the storage."""


History = tuple[Write, ...]
_histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()


def of(tensor: Tensor) -> History:
    """The writes to a plain meta tensor, and to those that it is a copy of, oldest first."""
    history = _histories.get(tensor.untyped_storage(), ())
    # Inference mode skips the kernels, but not the version counter.
    if history and (tensor.is_inference() or tensor._version > sum(write.name != "new" for write in history)):
        return (*history, Write("inference", (), False, "under torch.inference_mode"))
    return history


def is_registered(history: History) -> bool:
    """Whether it starts at a parameter or buffer. It does not after `.data =`, `.to("meta")` or unpickling."""
    return bool(history) and history[0].name in ("new", "=")


def give(tensor: Tensor, history: History) -> None:
    _histories[tensor.untyped_storage()] = history


@functools.cache
def watch() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_registered)
    nn.modules.module.register_module_buffer_registration_hook(_registered)
    for name in _SKIP_META:
        setattr(nn.init, name, _noting(getattr(nn.init, name)))


def _noting(init: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(init)
    def noting(tensor: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling() and tensor.device.type == "meta":
            _note(tensor.to_local() if hasattr(tensor, "to_local") else tensor, init.__name__, args, kwargs)
        return init(tensor, *args, **kwargs)

    return noting


def _is_watched(tensor: Any) -> bool:
    is_plain = isinstance(tensor, Tensor) and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    with _C.DisableTorchFunction():
        return is_plain and tensor.is_meta and _C._has_storage(tensor) and not nn.parameter.is_lazy(tensor)


def _registered(module: nn.Module, name: str, tensor: Any) -> None:
    if torch.compiler.is_compiling() or not _is_watched(tensor):
        return
    _kernels()
    earlier = of(tensor)
    if not is_registered(earlier):  # a tied tensor, or a copy, stays what it was
        replaces = vars(module)["_parameters"].get(name, vars(module)["_buffers"].get(name)) is not None
        give(tensor, ())
        _note(tensor, "=" if replaces else "new", (tensor,) * replaces, {})
        give(tensor, _histories[tensor.untyped_storage()] + earlier)


def _note(tensor: Tensor, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_out: bool = False) -> None:
    if not _is_watched(tensor):
        return
    name, args = ("fill_", (0,)) if name == "zero_" else (name, args)
    where, callers, unfinished = _stack()

    def comparable(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(comparable, value))
        # A tensor's values are unknown, so only the same line counts as giving the same.
        return where if isinstance(value, Tensor) else None if isinstance(value, torch.Generator) else value

    with _C.DisableTorchFunction():
        storage = tensor.untyped_storage()
        numel = storage.nbytes() // tensor.element_size()
        is_whole = name == "=" or tensor.numel() == numel
        part = () if is_whole else (tensor.storage_offset(), tensor.shape, tensor.stride())
    arguments = comparable((*args, *sorted(kwargs.items()), *part))
    write = Write(name, arguments, is_whole and (is_out or name in _OVERWRITES), where, callers, unfinished, numel)
    _histories[storage] = (*_histories.get(storage, ()), write)


def _stack() -> tuple[str, frozenset[str], frozenset[type]]:
    where, callers, unfinished = "", set(), set()
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if not where and not code.co_filename.startswith((_TORCH, _OARLOCK)):
            where = f"by {code.co_qualname} ({code.co_filename}:{frame.f_lineno})"
        callers.add("torch." * code.co_filename.startswith(_TORCH) + code.co_name)
        if code.co_name == "__init__" and code.co_argcount:
            built = frame.f_locals.get(code.co_varnames[0])
            if isinstance(built, nn.Module) and "all_tied_weights_keys" not in vars(built):
                unfinished.add(type(built))
        frame = frame.f_back
    return where, frozenset(callers), frozenset(unfinished)


@functools.cache
def _kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in _C._dispatch_get_all_op_names():
        if name.startswith("aten::") and _C._dispatch_has_kernel_for_dispatch_key(name, "Autograd"):
            base, _, overload = name.partition(".")
            schema = _C._get_schema(base, overload)
            written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
            if name in _COPIES:
                library.impl(name, functools.partial(_kernel, schema, _copied), "AutogradMeta")
            elif written in (["self"], ["out"]) and name != "aten::detach_":
                library.impl(name, functools.partial(_kernel, schema, _written), "AutogradMeta")
    return library


def _kernel(schema: Any, after: Callable[..., None], /, *args: Any, **kwargs: Any) -> Any:
    name = schema.name.removeprefix("aten::")
    operator = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
    with _C.DisableTorchFunction():
        given = list(args)
        # A scalar that torch wrapped in a tensor arrives as a number, and only some operators take it back as one.
        for index, (value, argument) in enumerate(zip(args, schema.arguments, strict=False)):
            if isinstance(value, int | float | complex) and isinstance(argument.type, _C.TensorType):
                given[index] = value if _C._should_allow_numbers_as_tensors(name) else torch.tensor(value, device="cpu")
        result = operator._op_dk(_C.DispatchKey.Autograd, *given, **kwargs)
        after(name, result, args, kwargs)
    return result


def _written(name: str, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if name == "copy_" and _is_watched(result) and _is_watched(args[1]) and (source := of(args[1])):
        own = of(result)
        # Into new memory, whole or piece by piece, as when a parameter is sharded.
        if not own or (own[0] is source[0] and own[-1].name == "moved" and own[: len(source)] == source):
            give(result, (*(own or source), source[-1]._replace(name="moved")))
            return
    is_out = "out" in kwargs
    target, args = (kwargs.pop("out"), args) if is_out else (args[0], args[1:])
    for tensor in target if isinstance(target, list) else [target]:
        _note(tensor, name, args, kwargs, is_out)


def _copied(name: str, result: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _is_watched(args[0]) and _is_watched(result) and result.shape == args[0].shape and (history := of(args[0])):
        give(result, history)
