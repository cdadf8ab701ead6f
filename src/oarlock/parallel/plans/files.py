"""A plan's file: JSON with one entry a line, and placements spelled as in Python."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from oarlock._util.files import write_atomically
from oarlock.errors import LayoutError, PlanError
from oarlock.layout import Mesh, Partial, Placement, Replicate, Shard
from oarlock.layout.layout import read_placements
from oarlock.parallel.plans.records import Prediction, Site, Traffic

if TYPE_CHECKING:
    from oarlock.parallel.plans.plan import Plan

FORMAT, VERSION = "oarlock plan", 1
MAX_BYTES = 64 << 20

_SHARD = re.compile(r"Shard\((?:dim=)?(-?\d{1,9})((?:,(?:groups|unit)=\d{1,18}){0,2})\)")
_PARTIAL = re.compile(r"Partial\((?:['\"](\w+)['\"])?\)")
_SECTIONS = ("format", "version", "mesh", "inputs", "parameters", "moves", "prediction")


def to_text(plan: "Plan") -> str:
    # Stands for the plan's mesh where only the names count, so that an edit may give placements as a dict.
    names = Mesh(json.loads("[" * len(plan.mesh) + "0" + "]" * len(plan.mesh)), list(plan.mesh))

    def spell(placements: Any) -> list[str]:
        return [repr(placement) for placement in read_placements(names, placements)]

    parameters = {
        name: {"placements": spell(placements)} | ({"shape": list(plan.shapes[name])} if name in plan.shapes else {})
        for name, placements in plan.parameters.items()
    }
    document: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "mesh": plan.mesh,
        "inputs": {name: spell(placements) for name, placements in plan.inputs.items()},
        "parameters": parameters,
        "moves": [site._asdict() | {"operands": list(map(spell, hint))} for site, hint in plan.moves.items()],
    }
    if plan.prediction is not None:
        collectives = [traffic._asdict() for traffic in plan.prediction.collectives]
        document["prediction"] = vars(plan.prediction) | {"collectives": collectives}
    return _spread(document, "") + "\n"


def _spread(value: Any, indent: str, depth: int = 2) -> str:
    """The outer `depth` levels take a line an entry."""
    if not (depth and value and isinstance(value, dict | list)):
        return json.dumps(value)
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _spread(item, inner, depth - 1) for item in value) + f"\n{indent}]"
    entries = (
        f"{json.dumps(k)}: {_spread(v, inner, depth - (k != 'prediction' or depth < 2))}" for k, v in value.items()
    )
    return "{\n" + ",\n".join(inner + entry for entry in entries) + f"\n{indent}}}"


def write(plan: "Plan", path: str | os.PathLike) -> None:
    text, target = to_text(plan), Path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, text.encode())
    except OSError as error:
        raise PlanError(
            f"cannot write the plan to {target}: {error.strerror}. Give a file in a writable folder."
        ) from None


def read(path: str | os.PathLike) -> tuple:
    """The plan's fields, in order."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PlanError(
            f"cannot read the plan {os.fspath(path)}: {error.strerror}. Give the file from Plan.save."
        ) from None
    try:
        if len(data) > MAX_BYTES:
            raise PlanError(
                f"it is larger than {MAX_BYTES >> 20} MiB, the limit for a plan. Give the file from Plan.save."
            )
        return _plan_fields(_parse(data))
    except PlanError as error:
        raise PlanError(f"{os.fspath(path)}: {error}") from None


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except PlanError:
        raise
    except (ValueError, RecursionError) as error:
        raise PlanError(f"it is not JSON ({error}). Correct it, or save the plan again.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise PlanError(f"the key {key!r} stands twice. Remove one.")
        found[key] = value
    return found


def _refuse(where: str, value: Any, wanted: str) -> NoReturn:
    raise PlanError(f"{where} is {'missing' if value is None else json.dumps(value)[:80]}. Give {wanted}.")


_WANTED = {dict: "an object", list: "a list", str: "a string", int: "a whole number from 0 up", float: "a number"}


def _typed(where: str, value: Any, kind: type) -> Any:
    if not (type(value) is kind or (kind, type(value)) == (float, int)) or (kind is int and value < 0):
        _refuse(where, value, _WANTED[kind])
    return value


def _fields(where: str, value: Any, **kinds: type) -> list[Any]:
    entry = _typed(where, value, dict)
    return [_typed(f"{where}.{key}", entry.get(key), kind) for key, kind in kinds.items()]


def _plan_fields(document: Any) -> tuple:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise PlanError(f'it is not a plan, which has "format": "{FORMAT}". Give the file from Plan.save.')
    if (version := _typed("version", document.get("version"), int)) != VERSION:
        raise PlanError(f"it is in format {version}, and this release reads format {VERSION}. Upgrade oarlock.")
    if unknown := [key for key in document if key not in _SECTIONS]:
        raise PlanError(f"it has the unknown key {unknown[0]!r}. The keys are {list(_SECTIONS)}.")
    mesh = {name: _typed(f"mesh.{name}", n, int) for name, n in _typed("mesh", document.get("mesh"), dict).items()}
    if not mesh or 0 in mesh.values():
        _refuse("mesh", mesh, 'sizes of 1 or more by name, such as {"dp": 2, "tp": 4}')

    def placements(where: str, value: Any) -> list[Placement]:
        if len(_typed(where, value, list)) != len(mesh):
            _refuse(where, value, f"one placement for each of {list(mesh)}")
        return [_placement(where, text) for text in value]

    parameters, shapes, inputs = {}, {}, {}
    for name, entry in _typed("parameters", document.get("parameters"), dict).items():
        where = f"parameters.{name}"
        parameters[name] = placements(f"{where}.placements", _typed(where, entry, dict).get("placements"))
        if "shape" in entry:
            sizes = _typed(f"{where}.shape", entry["shape"], list)
            shapes[name] = tuple(_typed(f"a size in {where}.shape", size, int) for size in sizes)
    for name, value in _typed("inputs", document.get("inputs", {}), dict).items():
        inputs[name] = placements(f"inputs.{name}", value)
    moves = _moves(_typed("moves", document.get("moves", []), list), placements)
    prediction = None if document.get("prediction") is None else _prediction(document["prediction"])
    return mesh, parameters, shapes, inputs, moves, prediction


def _moves(entries: list, placements: Callable[[str, Any], list[Placement]]) -> dict[Site, list[list[Placement]]]:
    moves = {}
    for i, entry in enumerate(entries):
        module, op, call, operands = _fields(f"moves[{i}]", entry, module=str, op=str, call=int, operands=list)
        if (site := Site(module, op, call)) in moves:
            raise PlanError(f"moves[{i}] names the same call as an earlier entry. Remove one.")
        moves[site] = [placements(f"an operand in moves[{i}]", operand) for operand in operands]
    return moves


def _prediction(value: Any) -> Prediction:
    seconds, memory, entries = _fields("prediction", value, seconds=float, memory=int, collectives=list)
    rows = [_fields(f"collectives[{i}]", e, op=str, nbytes=int, over=list, phase=str) for i, e in enumerate(entries)]
    return Prediction(seconds, memory, [Traffic(op, nbytes, tuple(over), phase) for op, nbytes, over, phase in rows])


def _placement(where: str, value: Any) -> Placement:
    text = "".join(value.split()).removeprefix("ol.") if isinstance(value, str) else ""
    try:
        if text in ("Replicate()", "Replicate"):
            return Replicate()
        if match := _PARTIAL.fullmatch(text):
            return Partial(match[1] or "sum")
        if match := _SHARD.fullmatch(text):
            return Shard(int(match[1]), **{name: int(n) for name, n in re.findall(r"(\w+)=(\d+)", match[2])})
    except LayoutError as error:
        raise PlanError(f"{where}: {error}") from None
    _refuse(f"a placement in {where}", value, '"Replicate()", "Shard(0)" or "Shard(1, groups=3, unit=64)"')
