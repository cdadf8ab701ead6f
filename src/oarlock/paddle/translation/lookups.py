"""Rewrite a program's lookups in server tables as fleet does: one `distributed_lookup_table` for each table.

A program has them as `sparse_embedding` wrote them, or as fleet left them, with a push and without an optimizer. Either
way the lookup here gets all that its push needs, and whatever else handles a table's gradient is dropped.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from oarlock.paddle.description import Description, Op, PaddleFileError, Variable, shown, walk
from oarlock.paddle.translation.training import GRADIENT, is_forward

LOOKUP, _PUSH = "distributed_lookup_table", "distributed_push_sparse"
_EMBEDDINGS = ("lookup_table", "lookup_table_v2")
_SENDS = ("send", "send_barrier")
# These say where rows live and how a gradient is stored. Servers since Paddle 2.3 read no entry but that of the counts.
_OF_EMBEDDING = {
    *("is_sparse", "remote_prefetch", "table_class", "table_names", "trainer_id", "epmap", "height_sections"),
    *("grad_inplace", "entry", "entry_config", "slot"),
}


class Rewritten(NamedTuple):
    description: Description
    table_ids: dict[str, int]
    problems: list[str]
    why_no_step: str | None = None


def _weight(op: Op) -> str:
    return op.inputs.get("W", [""])[0]


def _is_embedding(op: Op) -> bool:
    return op.type in _EMBEDDINGS and [len(op.inputs.get(slot, ())) for slot in ("Ids", "W")] == [1, 1]


def _table_ids(description: Description, given: Mapping[str, int]) -> tuple[dict[str, int], list[str]]:
    """The table behind each weight that servers hold, and which of those cannot be told."""
    embeddings = list(filter(_is_embedding, description.ops))
    remote = [op for op in embeddings if op.attrs.get("remote_prefetch", op.attrs.get("is_distributed"))]
    # Fleet numbers tables in the order of their optimizers, which is that of their names.
    numbers = {name: number for number, name in enumerate(sorted(set(map(_weight, remote))))}
    stored = {variable.name for variable in description.stored}
    names = {_weight(op) for op in remote if op.attrs.get("is_distributed")}
    found = {name: numbers[name] for name in sorted(names) if name not in stored or name not in description.saved}
    unsure = [name for name in found if name not in given] if description.tables_beside > len(numbers) else []
    found |= {_weight(op): op.attrs.get("table_id", 0) for op in description.ops if op.type == LOOKUP}
    if unknown := [name for name in given if name not in found]:
        raise PaddleFileError(
            f"tables= names {shown(unknown[0])}, but the tables of {description.path} are {shown(sorted(found))}."
        )
    return found | dict(given), [
        f"the table of {shown(name)}, unless it is given, as in tables={{{name!r}: 0}}: the model has only"
        f" {len(numbers)} of the {description.tables_beside} tables saved with it, which are numbered by name"
        for name in unsure
    ]


def _counts(description: Description, entry: object) -> tuple[list[str], dict[str, list[str]]]:
    """The two names in a ShowClickEntry, and as inputs those that were not cut from the program when it was saved."""
    kind, *names = str(entry).split(":")
    at_hand = {name for op in description.ops for name in op.writes} | set(description.feeds or ())
    if description.feeds is None:
        at_hand |= {name for name, variable in description.variables.items() if variable.is_data}
    if kind != "show_click_entry" or len(names) != 2:
        return [], {}
    return names, {slot: [name] for slot, name in zip(("Shows", "Clicks"), names, strict=True) if name in at_hand}


def _one_by_one(description: Description, table_ids: Mapping[str, int]) -> Iterator[Op]:
    """The operators, with a lookup for each slot."""
    ops, variables = description.ops, description.variables
    embeddings = [op for op in ops if _is_embedding(op) and _weight(op) in table_ids]
    # Fleet takes all tables' entry from the last lookup, and a table's padding from its first.
    counted_by, counts = _counts(description, embeddings[-1].attrs.get("entry") if embeddings else None)
    paddings = {_weight(op): op.attrs.get("padding_idx", -1) for op in reversed(embeddings)}
    pushes = {
        name.removesuffix(GRADIENT): (op, slot)
        for op in ops
        if op.type == _PUSH and isinstance(slots := op.attrs.get("slots") or [0] * len(op.writes), list)
        for name, slot in zip(op.writes, slots, strict=False)
    }
    for op in ops:
        weight = _weight(op)
        if op.type == LOOKUP and len(op.inputs.get("Ids", ())) == len(op.writes):
            attrs = op.attrs | {"table_id": table_ids[weight]}
            for ids, out in zip(op.inputs["Ids"], op.writes, strict=True):
                push, slot = pushes.get(out, (op, 0))
                own = {name: push.inputs[name] for name in ("Shows", "Clicks") if name in push.inputs}
                yield Op(LOOKUP, op.inputs | {"Ids": [ids]} | own, {"Outputs": [out]}, attrs | {"slots": [slot]})
        elif _is_embedding(op) and weight in table_ids:
            attrs = {name: value for name, value in op.attrs.items() if name not in _OF_EMBEDDING}
            attrs |= {"table_id": table_ids[weight], "padding_idx": paddings[weight], "lookup_table_version": op.type}
            attrs |= {"counted_by": counted_by, "slots": [op.attrs.get("slot", 0)]}
            if any(variables.get(name, Variable(name)).dtype == torch.float64 for name in op.writes):
                attrs["dtype"] = "float64"
            yield Op(LOOKUP, op.inputs | counts, {"Outputs": op.writes}, attrs)
        elif _is_embedding(op) and op.attrs.get("is_distributed"):
            # Paddle too looks up in place a weight that the trainer holds.
            yield replace(op, attrs=op.attrs | {"is_distributed": False})
        else:
            yield op


def _joined(ops: list[Op], variables: Mapping[str, Variable]) -> list[Op]:
    """Join each table's lookups at the first, and move ahead of it what computes their ids, shows and clicks."""
    writes = Counter(name for op in walk(ops) for name in op.writes)
    writes.update(name for name, variable in variables.items() if variable.is_data or variable.persistable)
    writers = {name: place for place, op in enumerate(ops) for name in op.writes}
    left = dict(enumerate(ops))
    result: list[Op] = []

    def move_ahead(names: list[str]) -> bool:
        places = set()
        while names:
            if (place := writers.get(names.pop())) in left and place not in places:
                op = left[place]
                if op.type == LOOKUP or op.blocks or any(writes[name] > 1 for name in op.writes):
                    return False
                places.add(place)
                names += op.reads
        result.extend(left.pop(place) for place in sorted(places))
        return True

    def kind(op: Op) -> object:
        # A lookup without a gradient must push nothing, not even zeros, since a push ages Adam's moments.
        is_pushed = any(name + GRADIENT in variables for name in op.writes)
        return op.inputs | {"Ids": None}, op.attrs | {"slots": None, "op_namescope": None}, is_pushed

    for place in range(len(ops)):
        if (op := left.get(place)) and op.type == LOOKUP and "slots" in op.attrs:
            move_ahead([*op.inputs.get("Shows", ()), *op.inputs.get("Clicks", ())])
            alike = [later for later, other in left.items() if other.type == LOOKUP and kind(other) == kind(op)]
            for later in alike[1:]:
                other = left[later]
                if all(writes[name] == 1 for name in other.writes) and move_ahead(list(other.inputs["Ids"])):
                    op.inputs["Ids"] = op.inputs["Ids"] + other.inputs["Ids"]
                    op.outputs["Outputs"] = op.writes + other.writes
                    op.attrs["slots"] += left.pop(later).attrs["slots"]
        if op:
            result.append(left.pop(place))
    return result


def rewrite(description: Description, given: Mapping[str, int]) -> Rewritten:
    """`given` replaces the table ids of some weights. `description` is left as it is."""
    table_ids, problems = _table_ids(description, given)
    ops = list(_one_by_one(description, table_ids))
    if not table_ids:
        return Rewritten(replace(description, ops=ops), {}, [])
    variables, kept, dropped = dict(description.variables), [], []
    of_tables = {*table_ids, *(name for name in variables if name.partition(GRADIENT)[0] in table_ids)}
    for op in ops:
        if op.type in (_PUSH, *_SENDS):
            continue
        if is_forward(op) or of_tables.isdisjoint(op.reads):
            kept.append(op)
        else:
            dropped.append(op)
            of_tables.update(op.writes)
    # The weights and their optimizers' moments are declared with a row for every id, and must never be made.
    used = {name for op in walk(kept) for name in op.reads if name not in table_ids}
    embedded = {_weight(op) for op in description.ops if _is_embedding(op)} & set(table_ids)
    for name in {*embedded, *(name for op in dropped for name in op.reads)} - used:
        if name in variables:
            variables[name] = replace(variables[name], persistable=False)
    why = None
    if any(op.type in _SENDS for op in ops):
        why = "leaves the optimizer of its dense weights to Paddle's servers"
    elif any(name not in table_ids for op in dropped for name in op.inputs.get("Param", ())):
        why = "updates dense weights by a table's gradient, as clipping by the global norm does"
    return Rewritten(replace(description, ops=_joined(kept, variables), variables=variables), table_ids, problems, why)
