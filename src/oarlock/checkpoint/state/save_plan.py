"""Plan a save: merge what each rank reports into one state, deduplicate replicas, and balance the writes.

Pure, and the same on every rank. A report has a `state` whose tensor nodes number its own list of `tensors`,
and whose table nodes its `tables`.
A `member` is a rank's position in the group that saves.
"""

import json
import math
from dataclasses import dataclass
from typing import Any

from oarlock.checkpoint.format import regions, values
from oarlock.checkpoint.format.values import Keys, Node, name_of, split
from oarlock.errors import CheckpointError
from oarlock.tensor.replica_check import are_alike


@dataclass
class WriteItem:
    """A member's own tensor `number`, which goes into its file as `name`, and is listed in the index as `piece`."""

    name: str
    number: int
    piece: dict[str, Any]


@dataclass
class TableItem:
    """A sparse table, which each of its `holders` has under a number of its own, and which one of them writes."""

    name: str
    holders: dict[int, int]
    writer: int
    is_current: bool
    """Whether the table's present rows are what all the holders gave."""


def _is_copy(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Replicas on GPUs, which have a summary, may differ in their last bits. The first one's are saved."""
    if one["checksums"] == other["checksums"]:
        return True
    return "summary" in one and "summary" in other and are_alike(one["summary"], other["summary"])


class SavePlan:
    def __init__(self, reports: list[dict[str, Any]], ranks: tuple[int, ...]) -> None:
        self._reports, self._ranks = reports, ranks
        self._numbers: dict[tuple, int] = {}
        self._names = {"__metadata__"}
        self._choices: list[tuple[int, str, dict[int, int], dict[str, Any]]] = []
        self.tensors: list[dict[str, Any]] = []
        self.tables: list[TableItem] = []
        self.differing: list[str] = []
        self.tables_differ = False
        self.state = self._merge({member: report["state"] for member, report in enumerate(reports)}, ())
        self.generation = {name: own for report in reports[::-1] for name, own in report["generation"].items()}
        self.writes = self._assign()

    def _merge(self, nodes: dict[int, Node], keys: Keys) -> Node:
        tags, contents = zip(*map(split, nodes.values()), strict=True)
        tag, has_tensor = tags[0], any(map(values.holds_tensor, nodes.values()))
        if not has_tensor and len({json.dumps(node) for node in nodes.values()}) == 1:
            return next(iter(nodes.values()))
        if len(set(tags)) == 1:
            own = dict(zip(nodes, contents, strict=True))
            if tag == "tensor":
                return self._merge_tensor(own, keys)
            if tag == "table" and len({key for _, key in contents}) == 1:
                return self._merge_table({member: number for member, (number, _) in own.items()}, contents[0][1], keys)
            if tag in ("array", "deque", "sparse") and all(item[:-1] == contents[0][:-1] for item in contents):
                return {tag: [*contents[0][:-1], self._merge({m: item[-1] for m, item in own.items()}, keys)]}
            if tag in values.SEQUENCES and has_tensor and len(set(map(len, contents))) == 1:
                numbers = range(len(contents[0]))
                return {tag: [self._merge({m: items[i] for m, items in own.items()}, (*keys, i)) for i in numbers]}
            if tag in values.MAPPINGS:
                by_key: dict[str, dict[int, Node]] = {}
                for member, items in own.items():
                    for key, item in items:
                        by_key.setdefault(json.dumps(key), {})[member] = item
                # Ranks may hold different tensors, as a pipeline's stages do. A plain dict comes back whole, though.
                if has_tensor or not keys or all(len(items) == len(nodes) for items in by_key.values()):
                    pairs = [(json.loads(key), items) for key, items in by_key.items()]
                    return {tag: [[k, self._merge(items, (*keys, values.decode(k, ())))] for k, items in pairs]}
        return self._by_rank([([member], self._merge({member: node}, keys)) for member, node in nodes.items()], keys)

    def _by_rank(self, variants: list[tuple[list[int], Node]], keys: Keys) -> Node:
        self.differing.append(name_of(keys))
        return {"by_rank": variants}

    def _merge_tensor(self, numbers: dict[int, int], keys: Keys) -> Node:
        """Ranks of one mesh hold one value. Each sub-mesh may hold its own, and so may each rank of a plain tensor."""
        meshes: dict[tuple, dict[int, int]] = {}
        for member, number in numbers.items():
            meshes.setdefault(tuple(self._metadata(member, number)["mesh"]), {})[member] = number
        variants: list[tuple[tuple, dict[regions.Region, tuple], dict[int, int]]] = []
        for own in meshes.values():
            kind, pieces = self._pieces(own, keys)
            for its_kind, theirs, members in variants:
                if (kind, pieces.keys()) == (its_kind, theirs.keys()) and all(
                    _is_copy(pieces[region][0], theirs[region][0]) for region in pieces
                ):
                    members.update(own)
                    break
            else:
                variants.append((kind, pieces, dict(own)))
        nodes = [(sorted(own), {"tensor": self._number(own, keys)}) for _, _, own in variants]
        return nodes[0][1] if len(nodes) == 1 else self._by_rank(nodes, keys)

    def _merge_table(self, numbers: dict[int, int], key: str, keys: Keys) -> Node:
        """Trainers of one table on servers hold one value, and so do ranks whose copies have the same bits."""
        copies: dict[str, dict[int, int]] = {}
        for member, number in numbers.items():
            copies.setdefault(self._reports[member]["tables"][number]["identity"], {})[member] = number
        nodes = [(sorted(own), {"table": [self._table_number(own), key]}) for own in copies.values()]
        self.tables_differ |= len(nodes) > 1
        return nodes[0][1] if len(nodes) == 1 else self._by_rank(nodes, keys)

    def _table_number(self, holders: dict[int, int]) -> int:
        if (known := next((n for n, item in enumerate(self.tables) if item.holders == holders), None)) is not None:
            return known
        reports = {member: self._reports[member]["tables"][number] for member, number in holders.items()}
        is_current = all(report["is_current"] and report["pushers"] <= len(holders) for report in reports.values())
        # Holders take turns. Of rows that were fixed earlier, the first one's count, as they do in a load.
        writer = list(holders)[len(self.tables) % len(holders) if is_current else 0]
        self.tables.append(TableItem(reports[writer]["name"], holders, writer, is_current))
        return len(self.tables) - 1

    def _metadata(self, member: int, number: int) -> dict[str, Any]:
        return self._reports[member]["tensors"][number]

    def _pieces(self, numbers: dict[int, int], keys: Keys) -> tuple[tuple, dict[regions.Region, tuple]]:
        """The dtype and shape, and for each distinct piece its first report and the members that hold those bytes."""
        kinds: dict[tuple, int] = {}
        pieces: dict[regions.Region, tuple] = {}
        for member, number in numbers.items():
            metadata = self._metadata(member, number)
            kinds.setdefault((metadata["dtype"], tuple(metadata["shape"])), member)
            if metadata["checksums"]:
                kept, holders = pieces.setdefault(regions.from_json(metadata["region"]), (metadata, {}))
                if kept["checksums"] == metadata["checksums"]:
                    holders[member] = number
                elif not _is_copy(kept, metadata):
                    first, other = self._ranks[next(iter(holders))], self._ranks[member]
                    raise CheckpointError(
                        f"{name_of(keys)} is replicated, but ranks {first} and {other} hold different values. Write to "
                        "to_local() alike on all replicas. OARLOCK_CHECK=1 finds where they part."
                    )
        kind = next(iter(kinds))
        if len(kinds) > 1 or sum(map(regions.size_of, pieces)) != math.prod(kind[1]):
            raise CheckpointError(
                f"the parts of {name_of(keys)} on ranks {[self._ranks[member] for member in numbers]} do not make up "
                "one tensor. Every rank of its mesh must save it, under the same key and in the same layout."
            )
        return kind, pieces

    def _number(self, numbers: dict[int, int], keys: Keys) -> int:
        """Its place in the index. A tensor that is tied to an earlier one on every rank gets that one's."""
        identity = tuple(numbers.items())
        if identity not in self._numbers:
            self._numbers[identity] = len(self.tensors)
            # Sub-meshes with one value have the same pieces, so theirs make up one tensor here too.
            (dtype, shape), pieces = self._pieces(numbers, keys)
            name = name_of(keys).encode(errors="replace").decode()
            name += f"#{len(self.tensors)}" * (name in self._names)
            while name in self._names:
                name += "#"
            self._names.add(name)
            self.tensors.append({"name": name, "dtype": dtype, "shape": shape, "pieces": []})
            for region, (kept, holders) in pieces.items():
                self.tensors[-1]["pieces"].append(piece := {"region": region, "checksums": kept["checksums"]})
                self._choices.append((regions.size_of(region) * values.DTYPES[dtype].itemsize, name, holders, piece))
        return self._numbers[identity]

    def _assign(self) -> list[list[WriteItem]]:
        """Pieces with no copy first, and then the others from large to small, each to the holder with least to do."""
        loads = [0] * len(self._reports)
        writes: list[list[WriteItem]] = [[] for _ in loads]
        for size, name, holders, piece in sorted(self._choices, key=lambda choice: (len(choice[2]) > 1, -choice[0])):
            member = min(holders, key=loads.__getitem__)
            loads[member] += size
            writes[member].append(WriteItem(name, holders[member], piece))
        return writes
