"""Read Paddle 3's `.json`, a PIR program."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from oarlock.paddle.description import DTYPES, MAX_BLOCK_DEPTH, Block, Description, Op, PaddleFileError, Variable

NEWEST_VERSION = 4
MAX_JSON_DEPTH = 256
_ELEMENTS = {
    "bool": "bool",
    "ui8": "uint8",
    "bf16": "bfloat16",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (64, 128)},
}
# An operator whose name ends with _ overwrites its first operand with its first result, except for these.
_OVERWRITES = {"assign_out_": 1, "where_": 1, "batch_norm_": None, "sync_batch_norm_": None, "share_data_": None}


def has_magic(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"base_code"' in file.read(4096).replace(b"\0", b"")


def _depth(text: str) -> int:
    outside_strings = "".join(re.sub(r"\\.", "", text).split('"')[::2])
    marks = np.frombuffer(re.sub(r"[^][{}]+", "", outside_strings).encode(), np.uint8)
    return int(np.where((marks == ord("[")) | (marks == ord("{")), 1, -1).cumsum().max(initial=0))


def _attribute(entry: dict[str, Any]) -> Any:
    if "VD" in entry:  # infinities and NaN
        return float(entry["VD"])
    if entry["#"] == "0.a_array":
        return [_attribute(item) for item in entry["D"]]
    if entry["#"] == "1.a_scalar":
        return entry["D"][1]
    return entry.get("D")


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _variable(name: str, kind: dict[str, Any]) -> Variable:
    if kind.get("#") != "0.t_dtensor":
        return Variable(name)
    element, shape = kind["D"][:2]
    dtype = DTYPES.get(_ELEMENTS.get(element["#"].removeprefix("0.t_"), ""))
    return Variable(name, dtype, tuple(_typed(size, int) for size in shape))


class _Reader:
    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self.lists: dict[int, list[str]] = {}
        self.variables: dict[str, Variable] = {}
        self.feeds: list[str] = []
        self.fetches: list[tuple[int, str]] = []

    def define(self, number: int, kind: dict[str, Any], name: str | None = None) -> Variable:
        variable = _variable(f"%{_typed(number, int)}" if name is None else _typed(name, str), kind)
        if name is not None and name.startswith("%"):
            raise PaddleFileError(f"the name {name[:40]!r} could be taken for a value's number")
        self.names[number] = variable.name
        return self.variables.setdefault(variable.name, variable)

    def block(self, region: dict[str, Any], depth: int) -> Block:
        if depth > MAX_BLOCK_DEPTH:
            raise PaddleFileError(f"its blocks nest more than {MAX_BLOCK_DEPTH} deep")
        (entry,) = region["blocks"]
        block = Block([], [self.define(arg["#"], arg.get("TT", {})).name for arg in entry["args"]])
        for item in entry["ops"]:
            if item["#"] == "p":
                variable = self.define(item["O"]["%"], item["O"]["TT"], item["A"][3])
                variable.is_parameter = bool(item["A"][1])
                variable.persistable, variable.stop_gradient = map(bool, item.get("OA", [1, 0])[:2])
            elif item["#"] == "2.yield":
                block.results = [self.value(operand["%"]) for operand in item["I"]]
            elif op := self.op(item, depth):
                block.ops.append(op)
        return block

    def value(self, number: int) -> str:
        if number not in self.names:
            raise PaddleFileError(f"it reads value {int(number)} before defining it, so it is damaged")
        return self.names[number]

    def values(self, number: int) -> list[str]:
        return self.lists[number] if number in self.lists else [self.value(number)]

    def results(self, number: int, kind: dict[str, Any]) -> list[str]:
        """A list of tensors is one value in PIR. Give each item a name, as the legacy format does."""
        if kind.get("#") != "0.t_vec":
            return [self.define(number, kind).name]
        names = self.lists[number] = [f"%{_typed(number, int)}.{index}" for index in range(len(kind["D"]))]
        self.variables.update((name, _variable(name, item)) for name, item in zip(names, kind["D"], strict=True))
        return names

    def op(self, item: dict[str, Any], depth: int) -> Op | None:
        kind = item["#"].removeprefix("1.")
        attrs = {_typed(entry["N"], str): _attribute(entry["AT"]) for entry in item["A"]}
        inputs = {str(index): self.values(operand["%"]) for index, operand in enumerate(item["I"]) if operand["%"]}
        if kind == "0.combine":
            self.lists[item["O"][0]["%"]] = [self.value(operand["%"]) for operand in item["I"]]
            return None
        if kind in ("0.split", "0.slice"):
            members = inputs["0"] if kind == "0.split" else [inputs["0"][attrs["index"]]]
            self.names.update(zip([out["%"] for out in item["O"]], members, strict=True))
            return None
        if kind in ("data", "feed"):
            self.feeds.append(self.define(item["O"][0]["%"], item["O"][0]["TT"], attrs["name"]).name)
            return None
        if kind == "fetch":
            self.names[item["O"][0]["%"]] = inputs["0"][0]
            self.fetches.append((_typed(attrs["col"], int), inputs["0"][0]))
            return None
        if kind == "0.shadow_output":
            return None
        blocks = [self.block(region, depth + 1) for region in item.get("regions", [])]
        outputs = {str(index): self.results(out["%"], out.get("TT", {})) for index, out in enumerate(item["O"])}
        if kind.endswith("_") and outputs and (target := inputs.get(str(_OVERWRITES.get(kind, 0)))):
            outputs["0"] = target
            self.names[item["O"][0]["%"]] = target[0]
        return Op(kind.replace("0.", "builtin.", 1), inputs, outputs, attrs, blocks)


def _parse(data: bytes) -> Any:
    try:
        text = data.decode(json.detect_encoding(data))
        if (depth := _depth(text)) <= MAX_JSON_DEPTH:
            return json.loads(text)
    except ValueError as error:
        raise PaddleFileError(f"it is truncated, damaged, or not JSON ({error})") from None
    raise PaddleFileError(f"its JSON nests {depth} deep, past the limit of {MAX_JSON_DEPTH}")


def read(path: Path, data: bytes) -> Description:
    document = _parse(data)
    header = document.get("base_code") if isinstance(document, dict) else None
    if not isinstance(header, dict) or header.get("magic") != "pir" or not isinstance(header.get("version"), int):
        raise PaddleFileError("it is JSON, but not a Paddle program: it lacks PIR's base_code")
    if (version := header["version"]) > NEWEST_VERSION:
        raise PaddleFileError(f"it has PIR version {version}, newer than {NEWEST_VERSION}, the last that oarlock reads")
    reader = _Reader()
    try:
        (region,) = document["program"]["regions"]
        ops = reader.block(region, 0).ops
    except PaddleFileError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise PaddleFileError(f"it is damaged: its structure is not PIR's ({type(error).__name__}: {error})") from None
    fetches = [name for _, name in sorted(reader.fetches)] or None
    return Description(path, True, f"PIR, version {version}", 3000000, reader.variables, ops, reader.feeds, fetches)
