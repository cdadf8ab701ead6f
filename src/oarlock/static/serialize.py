"""A program as one safetensors file: the graph as JSON in its metadata, and each block of state as bytes.

Nothing in a file is run or imported. Operators are looked up among those that torch already has.
"""

import json
import os
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, fx

from oarlock import _torch
from oarlock._torch.dispatch import OpOverload
from oarlock._util import files
from oarlock.errors import OarlockError
from oarlock.layout import Layout, Partial, Replicate, Shard
from oarlock.ops.declaration import NAMESPACE
from oarlock.static.errors import ProgramError
from oarlock.static.ir.graph import BUILTINS, Result, TensorType, add_call, calls, outputs, placeholders, traits
from oarlock.tensor import ProcessMesh

if TYPE_CHECKING:
    from oarlock.static.program import Program

FORMAT, VERSION = "oarlock program", 1
MAX_DEPTH = 16
_FILE_ACCESS = {"from_file"}
_PLACEMENTS: dict[str, Any] = {kind.__name__: kind for kind in (Replicate, Shard, Partial)}
_ENUMS = {str(x): x for x in vars(torch).values() if type(x) in (torch.dtype, torch.layout, torch.memory_format)}
_DAMAGE = (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError)


def is_program(path: str | os.PathLike) -> bool:
    """Whether the file says that it is a program, damaged or not."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(64)[8:].startswith(b'{"__metadata__":{"oarlock program":')


def _encode(value: Any, numbers: dict[fx.Node, int], depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ProgramError(f"its results nest more than {MAX_DEPTH} deep. Flatten them")

    def each(values: Any) -> list[Any]:
        return [_encode(item, numbers, depth + 1) for item in values]

    match value:
        case None | bool() | int() | float() | str():
            return value
        case fx.Node():
            return {"value": numbers[value]}
        case TensorType():
            return {"tensor": each(value)}
        case Result():
            return {"result": each([value.index, value.layout, value.device])}
        case Layout():
            placements = [[type(p).__name__, *vars(p).values()] for p in value.placements]
            return {"layout": [value.mesh.tolist(), value.mesh.dim_names, value.shape, placements, value.order]}
        case list():
            return each(value)
        case tuple():
            return {"tuple": each(value)}
        case dict():
            return {"dict": each(value.items())}
        case complex():
            return {"complex": [value.real, value.imag]}
        case torch.device():
            return {"device": str(value)}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": str(value)}
    if value is float:
        return {"number": None}
    fix = "Draw from torch's default generator" if isinstance(value, torch.Generator) else "Return tensors and numbers"
    raise ProgramError(f"it holds a {type(value).__name__}, which has no saved form. {fix}")


def _decode(data: Any, nodes: Sequence[fx.Node], depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ProgramError(f"it nests values more than {MAX_DEPTH} deep")

    def each(values: Any) -> list[Any]:
        return [_decode(item, nodes, depth + 1) for item in values]

    match data:
        case None | bool() | int() | float() | str():
            return data
        case list():
            return each(data)
        case {"value": int(number)} if 0 <= number < len(nodes):
            return nodes[number]
        case {"tensor": list(fields)}:
            dtype, shape, strides, device = each(fields)
            fits = type(dtype) is torch.dtype and type(device) is torch.device and len(shape) == len(strides)
            if fits and all(type(size) is int and size >= 0 for size in (*shape, *strides)):
                return TensorType(dtype, tuple(shape), tuple(strides), device)
        case {"result": [int(), _, _] as fields}:
            return Result(*each(fields))
        case {"layout": [grid, names, shape, placements, order]}:
            placed = tuple(_PLACEMENTS[name](*fields) for name, *fields in placements)
            return Layout(ProcessMesh(grid, names), tuple(shape), placed, tuple(order))
        case {"tuple": list(items)}:
            return tuple(each(items))
        case {"dict": list(items)}:
            return dict(each(items))
        case {"complex": [float(real), float(imag)]}:
            return complex(real, imag)
        case {"device": str(name)}:
            return torch.device(name)
        case {"torch": str(name)} if name in _ENUMS:
            return _ENUMS[name]
        case {"number": None}:
            return float
    raise ProgramError(f"it is damaged: {json.dumps(data)[:80]} is no value that a program can hold")


def _operator(name: str, allow: Sequence[str]) -> Any:
    if name in BUILTINS:
        return BUILTINS[name]
    if not (match := re.fullmatch(r"(\w+)\.(\w+)\.(\w+)", name, re.ASCII)) or match[2] in _FILE_ACCESS:
        return None
    if match[1] not in ("aten", NAMESPACE, *allow):
        return None
    packet = getattr(getattr(torch.ops, match[1]), match[2], None)
    found = getattr(packet, match[3], None)
    return found if isinstance(found, OpOverload) and _torch.dispatch.is_dispatched(found) else None


def _extent(tensor: Any) -> int:
    """How many elements lie from the first to the last."""
    strides = tensor.strides if type(tensor) is TensorType else tensor.stride()
    return 0 if 0 in tensor.shape else 1 + sum((n - 1) * s for n, s in zip(tensor.shape, strides, strict=True))


def _blocks(state: Sequence[Any]) -> tuple[dict[str, Tensor], list[Any]]:
    """The bytes that the state's tensors span, and where each tensor lies in them. Shared memory stays shared."""
    sharing: dict[int, list[Tensor]] = {}
    for value in state:
        if isinstance(value, Tensor) and not value.is_meta:
            sharing.setdefault(_torch.tensors.memory_id(value), []).append(value)
    blocks: dict[str, Tensor] = {}
    starts = {}
    for key, tensors in sharing.items():
        start = min(int(t.storage_offset()) * t.itemsize for t in tensors) // 16 * 16
        end = max((int(t.storage_offset()) + _extent(t)) * t.itemsize for t in tensors)
        whole = torch.empty(0, dtype=torch.uint8, device=tensors[0].device).set_(tensors[0].untyped_storage())
        starts[key] = str(len(blocks)), start
        blocks[str(len(blocks))] = whole[start:end].to("cpu", copy=True)
    places: list[Any] = []
    for value in state:
        if isinstance(value, Tensor) and not value.is_meta:
            name, start = starts[_torch.tensors.memory_id(value)]
            places.append([name, int(value.storage_offset()) - start // value.itemsize])
        else:
            places.append(None if isinstance(value, Tensor) else value)
    return blocks, places


def _checksum(text: str, blocks: dict[str, Tensor]) -> int:
    total = zlib.crc32(text.encode())
    for name in sorted(blocks):
        total = zlib.crc32(blocks[name].numpy().data, total)
    return total


def save(program: "Program", path: str | os.PathLike) -> None:
    graph, target = program.graph, Path(path)
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    blocks, places = _blocks(program.state)
    try:
        inputs = [[n.meta[k] for k in ("label", "val", "memory")] + [n.meta.get("layout")] for n in placeholders(graph)]
        steps = [
            [traits(n.target).target, n.args, n.kwargs, n.meta["val"], _brief(n.meta["site"])] for n in calls(graph)
        ]
        fields = {"inputs": inputs, "steps": steps, "outputs": outputs(graph), "returns": program.returns}
        body = {name: _encode(value, numbers) for name, value in fields.items()}
    except ProgramError as error:
        raise ProgramError(f"{program.name} cannot be saved: {error}.") from None
    body |= {name: getattr(program, name) for name in ("name", "rank", "constants", "keys")}
    text = json.dumps({**body, "state": places})
    # One key, so that it comes first in the file, where `is_program` looks.
    metadata = {FORMAT: f"{VERSION} {_checksum(text, blocks)} {text}"}
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(target) as draft:
            safetensors.torch.save_file(blocks, draft, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise ProgramError(f"{target}: cannot be written: {getattr(error, 'strerror', None) or error}.") from None


def _brief(site: str | None) -> str | None:
    """A file that is passed on should not show its author's folders."""
    return site and os.path.basename(site)


def load(path: str | os.PathLike, allow: Sequence[str], make: Callable[..., "Program"]) -> "Program":
    """`make` takes the fields of a `Program`, in their order."""
    try:
        program = make(*_fields(*_read(Path(path)), [allow] if isinstance(allow, str) else allow))
        program.verify()
    except ProgramError as error:
        raise ProgramError(f"{path}: {str(error).rstrip('.')}.") from None
    except OarlockError as error:
        raise ProgramError(f"{path}: {error}") from None
    except _DAMAGE as error:
        raise ProgramError(f"{path}: it is damaged ({type(error).__name__}: {str(error)[:200]}).") from None
    return program


def _read(path: Path) -> tuple[Any, dict[str, Tensor]]:
    if not path.is_file():
        raise ProgramError("it is a folder. Give the program's file" if path.is_dir() else "there is no such file")
    try:
        if not is_program(path):
            found = "is no oarlock program" if path.stat().st_size else "is empty"
            raise ProgramError(f"it {found}. Give a file that Program.save wrote")
        with safetensors.safe_open(path, "pt") as file:
            version, _, rest = file.metadata()[FORMAT].partition(" ")
            if version != str(VERSION):
                raise ProgramError(
                    f"it has format version {version[:20]!r}, and this oarlock reads {VERSION}. If the file is newer,"
                    " upgrade oarlock"
                )
            blocks = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise ProgramError(f"it cannot be read: {error.strerror or error}") from None
    except safetensors.SafetensorError as error:
        raise ProgramError(f"it is truncated or damaged ({error}). Copy or save it again") from None
    checksum, _, text = rest.partition(" ")
    if checksum != str(_checksum(text, blocks)):
        raise ProgramError("it is damaged: its checksum does not match. Copy or save it again")
    return json.loads(text), blocks


def _fields(body: Any, blocks: dict[str, Tensor], allow: Sequence[str]) -> tuple:
    operators = {step[0]: _operator(step[0], allow) for step in body["steps"]}
    if unknown := sorted(name for name, found in operators.items() if found is None):
        raise ProgramError(
            f"it calls operators that are unknown or not allowed: {', '.join(map(json.dumps, unknown))}. For your own,"
            ' import their module and pass allow=["their namespace"]'
        )
    graph, nodes = fx.Graph(), []  # type: ignore[var-annotated]
    for label, kind, memory, layout in _decode(body["inputs"], ()):
        if not (kind is float or type(kind) is TensorType) or not isinstance(layout, Layout | None):
            raise ProgramError(f"it is damaged: the input {label!r} has no type")
        nodes.append(graph.placeholder(f"input{len(nodes)}"))
        nodes[-1].meta.update(label=str(label), val=kind, memory=int(memory), layout=layout)
    count = len(nodes)
    for step in body["steps"]:
        name, args, kwargs, kind, site = _decode(step, nodes, 1)
        nodes.append(add_call(graph, operators[name], args, kwargs, kind, site and str(site)))
    results = _decode(body["outputs"], nodes)
    if not all(isinstance(node, fx.Node) for node in results):
        raise ProgramError("it is damaged: an output is not one of its values")
    graph.output(results)
    kinds = [node.meta["val"] for node in nodes[max(count - len(body["state"]), 0) : count]]
    state = [_state(kind, place, blocks) for kind, place in zip(kinds, body["state"], strict=True)]
    rank = None if body["rank"] is None else int(body["rank"])
    constants, keys = (tuple(map(str, body[name])) for name in ("constants", "keys"))
    return graph, state, _decode(body["returns"], ()), str(body["name"]), rank, constants, keys


def _state(kind: Any, place: Any, blocks: dict[str, Tensor]) -> Any:
    if kind is float:
        return float(place)
    if kind.device.type == "meta":
        return kind.empty()
    name, offset = place
    if _extent(kind) and not 0 <= offset <= len(blocks[name]) // kind.dtype.itemsize - _extent(kind):
        raise ProgramError(f"it is damaged: a {kind} does not fit in the bytes that it has")
    if kind.device.type != "cpu" and not torch.accelerator.is_available():
        raise ProgramError(f"it runs on {kind.device}, which this machine lacks. Trace it on the CPU")
    block = blocks[name] = blocks[name].to(kind.device)
    tensor = torch.empty(0, dtype=kind.dtype, device=kind.device)
    return tensor.set_(block.untyped_storage(), offset if _extent(kind) else 0, kind.shape, kind.strides)
