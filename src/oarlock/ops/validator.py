"""Check that a declaration agrees with itself, with the operators that it names, and with its implementation."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from oarlock.ops.declaration import EFFECTS, REQUIRED, Argument, Declaration, RegistryError
from oarlock.ops.infer import RULE_ARGUMENTS

_SCALARS: dict[str, tuple[type, ...]] = {"int": (int,), "float": (int, float), "bool": (bool,), "str": (str,)}


def fits(value: Any, kind: str) -> bool:
    """Whether a constant has the declared type."""
    if kind == "Tensor?":
        return value is None
    if kind.endswith("[]"):
        return isinstance(value, list | tuple) and all(fits(item, kind[:-2]) for item in value)
    return type(value) in _SCALARS.get(kind, ())


def _need(condition: object, problem: str) -> None:
    if not condition:
        raise RegistryError(problem)


def _by_name(arguments: Iterable[Argument]) -> dict[str, Argument]:
    return {argument.name: argument for argument in arguments}


def _check_signature(op: Declaration) -> None:
    _need(re.fullmatch(r"[a-z][a-z0-9_]*", op.name), "a name holds only small letters, digits and underscores")
    names = [argument.name for argument in (*op.args, *op.returns)]
    _need(len(set(names)) == len(names), "two of its arguments or outputs share a name")
    optional = [argument.default is not REQUIRED for argument in op.args]
    _need(optional == sorted(optional), "an argument without a default follows one that has a default")
    for output in op.returns:
        _need(output.type in ("Tensor", "Tensor[]"), f"the output {output.name} must be a Tensor or a Tensor[]")
    for effect in op.effects:
        _need(effect in list(EFFECTS), f"the effect {effect!r} is none of {', '.join(EFFECTS)}")
    _need(op.returns or op.effects or op.inplace, "it has no output and no effect")


def _check_inference(op: Declaration) -> None:
    args, outputs = _by_name(op.args), _by_name(op.returns)
    _need(set(op.infer) == set(outputs), f"infer covers {list(op.infer)}, but the outputs are {list(outputs)}")
    for name, rule in op.infer.items():
        kind = outputs[name].type
        for source in filter(None, (rule.like, rule.lod)):
            _need(source in args and args[source].type == kind, f"infer.{name}: {source!r} is no {kind} argument")
        if rule.append:
            _need(rule.append in args and args[rule.append].type == "int", f"infer.{name}: {rule.append!r} is no int")
        if rule.shape:
            _need(rule.shape in RULE_ARGUMENTS, f"infer.{name}: {rule.shape!r} is none of {', '.join(RULE_ARGUMENTS)}")
            needed = RULE_ARGUMENTS[rule.shape]
            _need(set(needed) <= set(args), f"infer.{name}: the rule {rule.shape} needs the arguments {needed}")


def _check_inplace(op: Declaration, declared: Mapping[str, Declaration]) -> None:
    _need(op.name.endswith("_") == bool(op.inplace), "a name ends with _ if, and only if, it has an inplace field")
    if not op.inplace:
        return
    _need(Argument(op.inplace.writes, "Tensor") in op.args, f"it writes {op.inplace.writes!r}, which is no Tensor")
    _need(op.inplace.of in declared, f"its out-of-place pair {op.inplace.of!r} is not declared")
    pair = declared[op.inplace.of]
    _need(op.args == pair.args, f"its arguments differ from those of its pair, {pair}")
    _need(op.effects == pair.effects, f"its effects differ from those of its pair, {pair.name}")
    _need(len(pair.returns) == 1 and not pair.returns[0].is_list, f"its pair, {pair.name}, must return one Tensor")
    _need(not op.returns and not op.backward, "an in-place operator returns nothing, and has its pair's backward")


def _check_backward(op: Declaration, declared: Mapping[str, Declaration]) -> None:
    if not op.backward:
        return
    backward, where = declared[op.backward.op], f"backward {op.backward.op}"
    gradients = [Argument(f"{output.name}_grad", output.type) for output in op.returns]
    attributes = _by_name(argument for argument in op.args if not argument.is_tensor)
    tensors = [argument for argument in op.args if argument.is_tensor]
    available = _by_name([*tensors, *op.returns, *gradients, *attributes.values()])
    taken = _by_name(backward.args)
    for name, source in op.backward.args.items():
        _need(name in taken, f"{where} has no argument {name!r}")
        _need(str(source) in available, f"{where} takes {source!r}, but the forward has only {', '.join(available)}")
        ours, theirs = available[source], taken[name]
        _need(ours.type == theirs.type, f"{where} takes `{theirs}`, a type that disagrees with the forward's `{ours}`")
        _need(ours.default == theirs.default, f"{where} has `{theirs}`, a default that disagrees with `{ours}`")
    sources = list(op.backward.args.values())
    for name in [*attributes, *_by_name(gradients)]:
        _need(name in sources, f"{where} does not take the argument {name}")
    # An attribute passed under another name, such as `sent` for `received`, states its own position.
    ordered = [source for name, source in op.backward.args.items() if source == name or source not in attributes]
    expected = [name for name in available if name in ordered]
    _need(ordered == expected, f"{where} takes {', '.join(ordered)}; the order must be {', '.join(expected)}")
    given = [getattr(_by_name(tensors).get(str(name)), "type", "").rstrip("?") for name in op.backward.gives]
    _need(
        given == [output.type for output in backward.returns],
        f"{where} is to give the gradients of {list(op.backward.gives)}, which disagrees with {backward}",
    )
    _need(op.backward.gives or op.backward.always, f"{where} gives no gradient, so it needs `always: true`")
    for name, values in op.backward.only.items():
        _need(name in attributes and fits(values, f"{attributes[name].type}[]"), f"{where}: only.{name} does not fit")


def _check_legacy(op: Declaration, declared: Mapping[str, Declaration]) -> None:
    tensors = [argument.name for argument in op.args if argument.is_tensor]
    attributes = _by_name(argument for argument in op.args if not argument.is_tensor)
    for legacy in op.legacy:
        where = f"legacy {legacy.name}"
        owners = [other.name for other in declared.values() for alias in other.legacy if alias.name == legacy.name]
        _need(len(owners) == 1, f"{where} is claimed by {' and '.join(owners)}")
        for field, names, known in [
            ("inputs", legacy.inputs, tensors),
            ("outputs", legacy.outputs, [output.name for output in op.returns]),
            ("attrs", legacy.attrs, list(attributes)),
            ("fixed", legacy.fixed, list(attributes)),
        ]:
            for name in names:
                _need(name in known, f"{where} names {name!r} under {field}, which does not exist; there are {known}")
        for name, value in legacy.fixed.items():
            _need(fits(value, attributes[name].type), f"{where} fixes `{attributes[name]}` at {value!r}")
        covered = {*legacy.inputs, *legacy.attrs, *legacy.fixed}
        for argument in op.args:
            _need(argument.name in covered or argument.default is not REQUIRED, f"{where} leaves out {argument.name}")


def validate(op: Declaration, declared: Mapping[str, Declaration]) -> None:
    """Raise a RegistryError at the first thing wrong with `op`. The caller adds the entry's name."""
    _check_signature(op)
    _check_inference(op)
    _check_inplace(op, declared)
    _check_backward(op, declared)
    _check_legacy(op, declared)


def check_implementation(op: Declaration, function: Callable[..., Any]) -> None:
    """The function must take the declared arguments, by the same names, in order, with the same defaults."""
    signature = inspect.signature(function)
    found = [
        (p.name, p.kind, tuple(p.default) if isinstance(p.default, list) else p.default)
        for p in signature.parameters.values()
    ]
    declared = [(argument.name, inspect.Parameter.POSITIONAL_OR_KEYWORD, argument.default) for argument in op.args]
    _need(
        found == declared,
        f"ops.yaml, entry {op.name}: the signature of its implementation, {function.__name__}{signature},"
        f" differs from the declared {op}.",
    )
