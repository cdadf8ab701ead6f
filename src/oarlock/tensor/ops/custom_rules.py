"""Sharding rules for users' own operators, and a check of a rule against one process."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch

from oarlock import _torch, comm, rules
from oarlock._torch.tree import replace_tensors, tensors_in
from oarlock.errors import LayoutError, UnsupportedError
from oarlock.layout import REPLICATE, SUM, Placement, Shard
from oarlock.tensor.creation import shard_tensor
from oarlock.tensor.dispatch.dispatcher import forget_plans
from oarlock.tensor.dispatch.op import callable_of
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.mesh import init_mesh


def add_rule(op: Any, factors: str, summed: str = "", whole: str = "", added: int | None = None) -> None:
    """Give an operator a sharding rule, so that it is called on the shards. Every rank adds the same rules.

    Args:
        op: A `torch.library` operator, an autograd Function, or a function that `__torch_function__` can override.
        factors: The dimensions of the tensor operands and the results, as in `"... k, k n -> ... n"`. Those that share
            a word are split together. docs/operators.md has the notation.
        summed: Factors that are summed over. Splitting one leaves a partial result.
        whole: Factors that are never split.
        added: The position of an operand that is added to the sum, as a bias is, and must count once.

    Raises:
        UnsupportedError: If `op` is a plain Python function, or writes to an operand.

    >>> class RowSum(torch.autograd.Function):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         return x.sum(1)
    >>> ol.add_rule(RowSum, "m k -> m", summed="k")
    >>> ol.check_rule(RowSum, torch.arange(12.0).view(3, 4))
    """
    target = _torch.dispatch.operator_of(op)
    if inspect.ismethod(target) and isinstance(target.__self__, type):
        target = target.__self__  # `MyFunction.apply`
    if inspect.isfunction(target) and not {"handle_torch_function", "has_torch_function"} & {*target.__code__.co_names}:
        raise UnsupportedError(
            f"add_rule: {target.__name__} is a plain Python function, so only the operations inside it are seen, and "
            "those have rules already. To treat it as one operator, wrap it with torch.library.custom_op."
        )
    if any(schema.is_mutable for schema in _torch.dispatch.schemas(target)):
        raise UnsupportedError(f"add_rule: {target} writes to an operand. Leave it to the fallback, which writes back.")
    rules.add_user_rule(target, rules.Notation(factors, summed, whole, added))
    forget_plans()


def check_rule(op: Any, *args: Any, **kwargs: Any) -> None:
    """Check a sharding rule against one process, in every placement. Every rank of a job of two or more calls it.

    Args:
        op: The operator, as given to `add_rule`.
        *args: Its arguments, with plain tensors. Gradients are compared for those that require them.
        **kwargs: Its keyword arguments.

    Raises:
        LayoutError: On every rank, if a result or a gradient differs, or the call takes the fallback.
    """
    if comm.world_size() == 1:
        raise UnsupportedError("check_rule: one rank splits nothing. Start the script with `oarlock run -n 2`.")
    mesh, call = init_mesh(all=-1), callable_of(op)
    operands = [shard_tensor(t, mesh, [REPLICATE]).full_tensor() for t in tensors_in((args, kwargs))]
    expected = _values_and_gradients(call, args, kwargs, [t.detach().requires_grad_(t.requires_grad) for t in operands])
    choices: list[list[Placement]] = [
        [REPLICATE, *map(Shard, range(t.ndim)), *[SUM] * t.is_floating_point()] for t in operands
    ]
    for placements in itertools.product(*choices):
        sharded = [shard_tensor(t, mesh, [p], None, t.requires_grad) for t, p in zip(operands, placements, strict=True)]
        with comm.record() as log:
            found = _values_and_gradients(call, args, kwargs, sharded)
        problem = f"it took the fallback in {log.fallbacks[0]}" if log.fallbacks else ""
        try:
            torch.testing.assert_close(found, expected, equal_nan=True, check_stride=False)
        except AssertionError as error:
            problem = f"it differs from one process. {error}"
        # A wrong rule may show on some ranks alone.
        if problems := [text for text in comm.group_of(mesh.ranks).gather_json(problem) if text]:
            raise LayoutError(f"check_rule: with operands placed as {list(placements)}, {problems[0]}")


def _values_and_gradients(call: Callable[..., Any], args: tuple, kwargs: dict, operands: list[Any]) -> dict[str, Any]:
    def whole(value: Any) -> Any:
        return value.full_tensor() if isinstance(value, DistTensor) else value

    args, kwargs = replace_tensors((args, kwargs), operands)
    results = [whole(t) for t in tensors_in([call(*args, **kwargs)])]
    found = {f"result {i}": t for i, t in enumerate(results)}
    if tracked := [t for t in results if t.requires_grad]:
        # All ones would hide shards that come back in the wrong order.
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(t.shape, generator=generator).to(t) for t in tracked]
        torch.autograd.backward(tracked, weights)
        found |= {f"gradient {i}": whole(t.grad) for i, t in enumerate(operands) if t.grad is not None}
    return found
