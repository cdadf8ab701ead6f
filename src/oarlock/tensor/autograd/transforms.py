"""TorchScript, `torch.func` and `torch.cond` skip `__torch_function__`, so each runs as one call on whole values."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch
from oarlock._torch.tree import map_tensors, tensors_in
from oarlock.tensor import views
from oarlock.tensor.dispatch import modes
from oarlock.tensor.dispatch.fallback import run_whole
from oarlock.tensor.dispatch.fingerprints import fingerprinted
from oarlock.tensor.dispatch.op import Op
from oarlock.tensor.dist_tensor import DistTensor


def _on_whole_values(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    op = Op(function)
    op.name, op.run, op.is_repeatable = name, run_whole, False

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        given = {id(t) for t in tensors_in((args, kwargs)) if isinstance(t, DistTensor)}
        if not given:
            return function(*args, **kwargs)
        modes.refuse_observers(name)
        return map_tensors(lambda t: t if id(t) in given else _plain(t), fingerprinted(op, args, kwargs))

    return call


def _plain(result: Tensor) -> Tensor:
    """A view stays distributed, so that a write to it reaches its base."""
    if isinstance(result, DistTensor) and not views.has_aliases(result):
        return result.full_tensor()
    return result


def _scripted(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        outer, modes.script.tracks_gradients = modes.script.tracks_gradients, torch.is_grad_enabled()
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            raise modes.script.refusal or error from None
        finally:
            modes.script.tracks_gradients, modes.script.refusal = outer, None

    return _on_whole_values("TorchScript", call)


def _with_whole_results(check: Callable[..., Any]) -> Callable[..., Any]:
    """`gradcheck` hangs nodes of its own on the results, past dispatch."""

    def whole(func: Callable[..., Any], *args: Any) -> Any:
        return map_tensors(lambda t: t.full_tensor() if isinstance(t, DistTensor) else t, func(*args))

    return lambda func, *args, **kwargs: check(functools.partial(whole, func), *args, **kwargs)


_torch.patches.intercept_transforms(_on_whole_values)
_torch.patches.intercept_scripts(_scripted)
_torch.patches.intercept_gradcheck(_with_whole_results)
