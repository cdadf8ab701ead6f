"""Write the registry's reference page: `python -m oarlock.ops.reference > docs/registry.md`."""

from collections.abc import Iterable, Iterator, Mapping

from oarlock.ops import registry
from oarlock.ops.declaration import EFFECTS, Backward, Declaration, Inference, Legacy

_INTRODUCTION = """\
# Operator registry

<!-- Generated from ops.yaml: python -m oarlock.ops.reference > docs/registry.md -->

`src/oarlock/ops/ops.yaml` declares every operator that oarlock adds to torch. Importing `oarlock.ops` validates the
file and registers the operators through `torch.library`, with inference and autograd derived from the declaration.

```python
ol.ops.registry["all_reduce"]  # the declaration
torch.ops.oarlock.all_reduce(x, [0, 1])  # runs it
```

`group` lists global ranks, and `src` and `dst` are global ranks, so a saved program needs no table of groups.

## Adding an operator

| Field | Meaning |
| --- | --- |
| `op`, `doc` | The name, and a sentence for this page. |
| `args`, `returns` | `(type name=default, ...)`. Types: `Tensor`, `Tensor?`, `int`, `float`, `bool`, `str`, and lists such as `Tensor[]`. |
| `effects` | See below. |
| `infer` | For each output: `like` an argument (item by item for a list), changed by a `shape` rule of `ops/infer.py`, a last dimension to `append`, or a `dtype`. `lod` names the argument whose sequence offsets it keeps. |
| `inplace` | `writes` an argument with the result `of` its out-of-place pair. Its arguments and effects must be the pair's. |
| `backward` | `op` takes forward tensors, outputs, each `<output>_grad`, and then every attribute with the same type and default, in that order. `args` lists those that it names differently. `gives` names the arguments whose gradients it returns. `only` limits attribute values. `always: true` runs it even if no argument requires a gradient. |
| `legacy` | Paddle operators: `name`, then `inputs`, `outputs` and `attrs` from our names to Paddle's, and `fixed` values. `ol.paddle.load` translates by these. |
| `provider` | The module that binds the implementation with `@registry.implements("name")`, imported on the first call. The function's names, order and defaults must be the declared ones. |

The file has `version: 1`. An error in it names the entry.

An operator that an entry of `comm/declarations.py` names needs no function: `comm/operators.py` derives it.
"""  # noqa: E501


def _inference(name: str, rule: Inference) -> str:
    parts = [
        f"like `{rule.like}`",
        rule.shape and f"shape {rule.shape}",
        rule.append and f"`{rule.append}` appended to the shape",
        rule.dtype and str(rule.dtype).removeprefix("torch."),
        rule.lod and f"with the LoD of `{rule.lod}`",
    ]
    return f"- `{name}`: {', '.join(str(part) for part in parts if part)}."


def _backward(rule: Backward) -> str:
    gives = f", the gradient of {', '.join(f'`{name}`' for name in rule.gives)}" if rule.gives else ""
    only = "".join(f", for `{name}` {' or '.join(map(str, values))}" for name, values in rule.only.items())
    always = ". It runs even if no argument requires a gradient" if rule.always else ""
    return f"- Backward: `{rule.op}({', '.join(rule.args.values())})`{gives}{only}{always}."


def _legacy(alias: Legacy) -> str:
    names = [f"{ours} = {theirs}" for ours, theirs in {**alias.inputs, **alias.outputs, **alias.attrs}.items()]
    fixed = [f"{name} is {value}" for name, value in alias.fixed.items()]
    return f"- Paddle's `{alias.name}`: {', '.join(names + fixed)}."


def _section(op: Declaration) -> Iterator[str]:
    yield from (f"### {op.name}", "", f"`{op}`", "")
    if op.inplace:
        yield from (f"Stores the result of `{op.inplace.of}` in `{op.inplace.writes}`.", "")
    if op.doc:
        yield from (op.doc, "")
    if op.effects:
        yield f"- Effects: {', '.join(op.effects)}."
    yield from (_inference(name, rule) for name, rule in op.infer.items())
    if op.backward:
        yield _backward(op.backward)
    yield from map(_legacy, op.legacy)
    yield ""


def page(declarations: Mapping[str, Declaration]) -> str:
    lines: Iterable[str] = [
        _INTRODUCTION,
        "| Effect | Meaning |",
        "| --- | --- |",
        *(f"| `{name}` | {meaning} |" for name, meaning in EFFECTS.items()),
        "",
        "## Operators",
        "",
        *(line for op in declarations.values() for line in _section(op)),
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(registry), end="")
