"""Take a legacy training program apart. PyTorch differentiates the forward part in place of the backward operators."""

from dataclasses import dataclass, field

from oarlock.ops import registry
from oarlock.paddle.description import Description, Op, shown

GRADIENT = "@GRAD"
_BACKWARD, _OPTIMIZE, _LOSS = 1, 2, 256
# Operators that Paddle's backward pass emits besides those named *_grad, as the gradient of a forward operator.
_ORDINARY_GRADIENTS = {
    *("sum", "scale", "cast", "assign", "concat", "stack", "fill_constant", "fill_any_like", "fill_zeros_like"),
    *("select_input", "select_output", "read_from_array", "write_to_array", "increment", "flip", "cumsum"),
}


@dataclass
class Parts:
    """`seed` computes the gradient of `loss`. `update` reads the gradients of `trained`, and runs the optimizer."""

    forward: list[Op] = field(default_factory=list)
    seed: list[Op] = field(default_factory=list)
    update: list[Op] = field(default_factory=list)
    loss: str | None = None
    trained: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def _role(op: Op) -> int:
    role = op.attrs.get("op_role", 0)
    return role if isinstance(role, int) else 0


def is_forward(op: Op) -> bool:
    return not _role(op) & (_BACKWARD | _OPTIMIZE)


def _derived_types(forward: list[Op]) -> set[str]:
    """The operators that autograd replaces, given those of the forward part."""
    types = {op.type for op in forward}
    declared = [registry.legacy[name][0].backward for name in types if name in registry.legacy]
    derived = {alias.name for backward in declared if backward for alias in registry[backward.op].legacy}
    if "c_identity" in types:
        derived.add("c_allreduce_sum")
    if "c_allreduce_sum" in types:
        derived.add("c_identity")
    return derived | _ORDINARY_GRADIENTS | {f"{name}_grad{suffix}" for name in types for suffix in ("", "2")}


def split(description: Description) -> Parts:
    ops = description.ops
    seeds = [op for op in ops if _role(op) == _BACKWARD | _LOSS and op.writes and op.writes[0].endswith(GRADIENT)]
    if not seeds:
        # An exported model may keep the roles of the program that it was cut from.
        return Parts(forward=ops)
    seed = seeds[0].writes[0]
    parts = Parts(list(filter(is_forward, ops)), loss=seed.removesuffix(GRADIENT))
    if len({op.writes[0] for op in seeds}) > 1:
        parts.problems.append("a backward pass from more than one loss")
    derived = _derived_types(parts.forward)
    final = {variable.name + GRADIENT for variable in description.stored}
    after_gradients = set(final)
    for op in ops:
        if op.writes == [seed] and _role(op) & _BACKWARD:
            parts.seed.append(op)
        elif _role(op) & _OPTIMIZE or (_role(op) & _BACKWARD and after_gradients.intersection(op.reads)):
            # This includes the sums of a data-parallel program, which autograd would not make.
            parts.update.append(op)
            after_gradients.update(op.writes)
        elif _role(op) & _BACKWARD and op.type not in derived and not op.type.endswith("_grad"):
            parts.problems.append(f"{shown(op.type)} in the backward pass")
    read = {name for op in parts.update for name in op.reads}
    parts.trained = sorted(name.removesuffix(GRADIENT) for name in final & read)
    return parts
