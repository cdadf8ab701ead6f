"""Read Paddle 2's `.pdmodel`, a ProgramDesc message."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from oarlock.paddle.description import DTYPES, MAX_BLOCK_DEPTH, Block, Description, Op, PaddleFileError, Variable, shown
from oarlock.paddle.files.schema import ProgramDesc

NEWEST_VERSION = 3003999
_ASSUMED_VERSION = 2006000
_TENSOR, _ROWS, _ARRAY = 7, 8, 13
# The field that holds an attribute's value, by the attribute's type.
_ATTRIBUTE_FIELDS = (
    *("i", "f", "s", "ints", "floats", "strings", "b", "bools", "block_idx", "l", "blocks_idx", "longs"),
    *("float64s", "var_name", "vars_name", "float64", "scalar", "scalars"),
)
_SCALAR_FIELDS = {1: "b", 2: "i", 3: "r"}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, int | float):
        return value
    if hasattr(value, "HasField"):
        return getattr(value, _SCALAR_FIELDS[value.type]) if value.type in _SCALAR_FIELDS else "a complex number"
    return [_plain(item) for item in value]


def _variable(message: Any, name: str) -> Variable:
    if message.type.type == _ROWS and message.persistable:
        # The weight of a sparse_embedding. Servers hold it, so it is in no parameter file.
        return Variable(name, shape=tuple(message.type.selected_rows.dims))
    if message.type.type != _TENSOR:
        return Variable(name)
    tensor = message.type.lod_tensor.tensor
    return Variable(
        name,
        DTYPES.get(tensor.data_type),
        tuple(tensor.dims),
        message.type.lod_tensor.lod_level,
        persistable=message.persistable,
        is_parameter=message.is_parameter,
        stop_gradient=message.stop_gradient,
        is_data=message.need_check_feed,
    )


class _Reader:
    def __init__(self, blocks: Any) -> None:
        self.blocks = blocks
        self.variables: dict[str, Variable] = {}
        self.entered: set[int] = set()

    def block(self, index: int, outer: Mapping[str, str], depth: int) -> Block:
        if depth > MAX_BLOCK_DEPTH:
            raise PaddleFileError(f"its blocks nest more than {MAX_BLOCK_DEPTH} deep")
        if not 0 <= index < len(self.blocks):
            raise PaddleFileError(f"it uses block {index} of {len(self.blocks)}, so it is truncated or damaged")
        if index in self.entered:
            raise PaddleFileError(f"it uses block {index} twice, so it is damaged")
        self.entered.add(index)
        renamed, ops = dict(outer), []
        for message in self.blocks[index].vars:
            name = unique = _plain(message.name)
            if name in self.variables and index:
                if message.persistable:
                    continue
                # A block's own variable hides an outer one of the same name.
                unique = renamed[name] = f"{name}@block{index}"
            self.variables[unique] = _variable(message, unique)
            if message.type.type == _ARRAY:
                ops.append(Op("create_array", {}, {"Out": [unique]}))
        return Block(ops + [self.op(message, renamed, depth) for message in self.blocks[index].ops])

    def op(self, message: Any, renamed: Mapping[str, str], depth: int) -> Op:
        def slots(messages: Any) -> dict[str, list[str]]:
            return {_plain(slot.parameter): variables(slot.arguments) for slot in messages if slot.arguments}

        def variables(names: Any) -> list[str]:
            return [renamed.get(name, name) for name in _plain(names)]

        op = Op(_plain(message.type), slots(message.inputs), slots(message.outputs))
        for attribute in message.attrs:
            name = _plain(attribute.name)
            if not 0 <= attribute.type < len(_ATTRIBUTE_FIELDS):
                raise PaddleFileError(f"{shown(op.type)} has an attribute of unknown type {attribute.type}")
            field = _ATTRIBUTE_FIELDS[attribute.type]
            value = getattr(attribute, field)
            if field == "block_idx":
                op.blocks.append(self.block(value, renamed, depth + 1))
            elif field in ("var_name", "vars_name"):
                op.inputs[name] = variables([value] if field == "var_name" else value)
            elif name != "op_callstack":
                op.attrs[name] = _plain(value)
        if op.type == "write_to_array":
            op.inputs["Array"] = op.writes
        return op


def _by_column(ops: list[Op], kind: str) -> list[str] | None:
    marked = [(op.attrs.get("col"), op.writes if kind == "feed" else op.reads) for op in ops if op.type == kind]
    if not all(isinstance(column, int) and len(names) == 1 for column, names in marked):
        raise PaddleFileError(f"a {kind} operator is damaged")
    return [names[0] for _, names in sorted(marked)] or None


def read(path: Path, data: bytes) -> Description:
    program = ProgramDesc()
    try:
        program.ParseFromString(data)
    except DecodeError:
        raise PaddleFileError("it is truncated, damaged, or not a Paddle program") from None
    if not program.blocks or not program.blocks[0].HasField("parent_idx"):
        raise PaddleFileError("it is not a Paddle program: it has no block of operators")
    version = program.version.version if program.HasField("version") else _ASSUMED_VERSION
    release = f"{version // 1000000}.{version // 1000 % 1000}.{version % 1000}"
    if version > NEWEST_VERSION:
        raise PaddleFileError(
            f"it was written by Paddle version {release}, newer than 3.3, the last that oarlock reads"
        )
    reader = _Reader(program.blocks)
    ops = reader.block(0, {}, 0).ops
    feeds, fetches = _by_column(ops, "feed"), _by_column(ops, "fetch")
    ops = [op for op in ops if op.type not in ("feed", "fetch")]
    return Description(path, False, f"ProgramDesc, Paddle {release}", version, reader.variables, ops, feeds, fetches)
