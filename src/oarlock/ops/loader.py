"""Turn the text of ops.yaml into validated declarations."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import torch
import yaml

from oarlock.ops.declaration import Argument, Backward, Declaration, Inference, InPlace, Legacy, RegistryError
from oarlock.ops.validator import fits, validate

VERSION = 1
_TYPES = r"Tensor(?:\[\]|\?)?|(?:int|float|bool|str)(?:\[\])?"
_ARGUMENT = re.compile(rf'\s*({_TYPES})\s+([a-z]\w*)\s*(?:=\s*("[^"]*"|\[[^]]*\]|[^,\s]+))?\s*(?:,|$)')
_WORDS = {"true": "True", "false": "False"}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """The safe loader, except that a repeated key is an error and does not replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) != len(node.value):
            raise RegistryError(f"ops.yaml: the mapping at line {node.start_mark.line + 1} repeats a key.")
        return mapping


def _fields(entry: Any, where: str, required: Mapping[str, type], **optional: Any) -> dict[str, Any]:
    """Check the keys and value types of a mapping. An optional key's default also gives its type."""
    if not isinstance(entry, dict):
        raise RegistryError(f"{where} must be a mapping, not {entry!r}")
    types = {**required, **{key: type(default) for key, default in optional.items()}}
    for key, value in entry.items():
        if key not in types:
            raise RegistryError(f"{where} has the unknown field {key!r}; it takes {', '.join(types)}")
        if not isinstance(value, types[key]):
            raise RegistryError(f"{where}: {key} must be a {types[key].__name__}, not {value!r}")
    if missing := [key for key in required if key not in entry]:
        raise RegistryError(f"{where} lacks {', '.join(missing)}")
    return {**optional, **entry}


def _arguments(text: str) -> tuple[Argument, ...]:
    if not (text.startswith("(") and text.endswith(")")):
        raise RegistryError(f"{text!r} must be in parentheses, as in (Tensor x, int dim=0)")
    rest, arguments = text[1:-1].strip(), []
    while rest:
        if not (match := _ARGUMENT.match(rest)):
            raise RegistryError(f"cannot read {rest!r} as `type name` or `type name=default`")
        kind, name, written = match.groups()
        if written is None:
            arguments.append(Argument(name, kind))
        else:
            try:
                default = ast.literal_eval(_WORDS.get(written, written))
            except (SyntaxError, ValueError):
                raise RegistryError(f"cannot read the default {written} of {name}") from None
            if not fits(default, kind):
                raise RegistryError(f"the default {written} of {name} is no {kind}")
            arguments.append(Argument(name, kind, tuple(default) if isinstance(default, list) else default))
        rest = rest[match.end() :].lstrip()
    return tuple(arguments)


def _inference(entry: Any, output: str) -> Inference:
    fields = _fields(entry, f"infer.{output}", {"like": str}, shape="", append="", dtype="", lod="")
    if name := fields["dtype"]:
        fields["dtype"] = vars(torch).get(name)
        if not isinstance(fields["dtype"], torch.dtype):
            raise RegistryError(f"infer.{output}: {name!r} is no dtype")
    return Inference(**{key: value for key, value in fields.items() if value != ""})


def _backward(entry: Any, signatures: Mapping[str, Any]) -> Backward:
    fields = _fields(entry, "backward", {"op": str}, args={}, gives=[], only={}, always=False)
    if not isinstance(signatures.get(fields["op"]), str):
        raise RegistryError(f"its backward {fields['op']!r} is not declared")
    same_names = {argument.name: argument.name for argument in _arguments(signatures[fields["op"]])}
    return Backward(**{**fields, "args": {**same_names, **fields["args"]}, "gives": tuple(fields["gives"])})


def _declaration(entry: Any, signatures: Mapping[str, Any]) -> Declaration:
    fields = _fields(
        entry,
        "the entry",
        {"op": str, "args": str},
        doc="",
        returns="()",
        effects=[],
        infer={},
        backward={},
        inplace={},
        legacy=[],
        provider="",
    )
    inplace = None
    if fields["inplace"]:
        inplace = InPlace(**_fields(fields["inplace"], "inplace", {"writes": str, "of": str}))
    return Declaration(
        name=fields["op"],
        doc=fields["doc"].strip(),
        args=_arguments(fields["args"]),
        returns=_arguments(fields["returns"]),
        effects=tuple(fields["effects"]),
        infer={output: _inference(rule, output) for output, rule in fields["infer"].items()},
        backward=_backward(fields["backward"], signatures) if fields["backward"] else None,
        inplace=inplace,
        legacy=tuple(
            Legacy(**_fields(legacy, "legacy", {"name": str}, inputs={}, outputs={}, attrs={}, fixed={}))
            for legacy in fields["legacy"]
        ),
        provider=fields["provider"] or None,
    )


def load(text: str) -> dict[str, Declaration]:
    """The declarations in `text`, by name. An error names the entry."""
    try:
        document = _fields(yaml.load(text, _Loader), "ops.yaml", {"version": int, "ops": list})
    except yaml.YAMLError as error:
        raise RegistryError(f"ops.yaml is not YAML: {error}") from None
    if document["version"] != VERSION:
        raise RegistryError(f"ops.yaml has version {document['version']}, and this oarlock reads {VERSION}.")
    entries = document["ops"]
    signatures = {str(entry.get("op")): entry.get("args") for entry in entries if isinstance(entry, dict)}
    declarations: dict[str, Declaration] = {}
    label = ""
    try:
        for number, entry in enumerate(entries, 1):
            label = str(entry.get("op", number) if isinstance(entry, dict) else number)
            if label in declarations:
                raise RegistryError("it is declared twice")
            declarations[label] = _declaration(entry, signatures)
        for label in declarations:
            validate(declarations[label], declarations)
    except RegistryError as error:
        raise RegistryError(f"ops.yaml, entry {label}: {error}.") from None
    return declarations
