"""Find, before they run, programs whose collectives do not pair up across ranks."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from oarlock import comm
from oarlock.errors import CommError
from oarlock.ops import registry
from oarlock.static.ir.graph import calls, named, traits
from oarlock.static.ir.printer import type_text

Ranks = tuple[int, ...]
Entry = list[Any]
"""A call as JSON: its ranks, what they must agree on, the user's line, and "send", "recv" or ""."""

# The shapes of these operators' tensors may differ by rank. The transport compares them, piece by piece.
_UNEVEN_ARGUMENTS = {"xs", "like", "sent", "received"}


def group_of(node: fx.Node) -> Ranks | None:
    """The ranks that all take part in this call. None for local work, and for a send or a receive."""
    if node.op != "call_function" or "communicates" not in traits(node.target).effects or _role(node):
        return None
    return tuple(named(node)["group"])


def collectives(graph: fx.Graph) -> dict[Ranks, list[fx.Node]]:
    """Each group's calls. Groups come in an order that all ranks share."""
    found = defaultdict(list)
    for node in graph.nodes:
        if (ranks := group_of(node)) and len(ranks) > 1:
            found[ranks].append(node)
    return dict(sorted(found.items()))


def _pure_name(node: fx.Node) -> str:
    name = traits(node.target).name
    return inplace.of if (inplace := registry[name].inplace) else name


def _role(node: fx.Node) -> str:
    return name if (name := _pure_name(node)) in ("send", "recv") else ""


def _entry(node: fx.Node) -> Entry:
    values, role = named(node), _role(node)
    ranks = list(values.pop("group"))
    if role:
        ranks = [values.pop("dst" if role == "send" else "src")]
    tensors = [x for value in values.values() for x in (value if isinstance(value, list) else [value])]
    kinds = [x.meta["val"] for x in tensors if isinstance(x, fx.Node)]
    if "like" in values or values.get("sent"):
        parts = [str(kinds[0].dtype).removeprefix("torch.")]
    else:
        parts = [type_text(kind) for kind in kinds]
    parts += [f"{k}={v}" for k, v in values.items() if k not in _UNEVEN_ARGUMENTS and not isinstance(v, fx.Node)]
    return [ranks, f"{_pure_name(node)}({', '.join(parts)})", node.meta.get("site"), role]


def check_all(graph: fx.Graph, group: comm.Group) -> None:
    own = [_entry(node) for node in calls(graph) if "communicates" in traits(node.target).effects]
    _simulate(dict(zip(group.ranks, group.gather_json(own), strict=True)))


class Agreements:
    """A cache of what the ranks have exchanged about one function's programs.

    A rank may retrace when the others do not, say for a shorter last batch. So it communicates only if its own
    contribution is new, and otherwise reuses the earlier replies.
    """

    def __init__(self) -> None:
        self._said: dict[tuple, list[Any]] = {}
        self._checked: fx.Graph | None = None

    def exchange(self, topic: str, nodes: Sequence[fx.Node], own: Any) -> list[Any]:
        """Every member's view of `nodes`, which are all the calls of one group."""
        ranks = group_of(nodes[0]) or ()
        key = (topic, ranks, tuple(_entry(node)[1] for node in nodes), json.dumps(own))
        if key not in self._said:
            self._said[key] = _gather(ranks, topic, own)
        return self._said[key]

    def check(self, graph: fx.Graph, also: Sequence[Ranks] = ()) -> None:
        """Raise unless each group that the graph uses, and each of `also`, makes the same calls on all its members."""
        if graph is self._checked:
            return
        groups = collectives(graph)
        own = [_entry(node) for node in graph.nodes if len(group_of(node) or ()) > 1]
        schedules: dict[int, list[Entry]] = {}
        keys = {
            ranks: ("pairing", ranks, tuple(e[1] for e in own if e[0] == list(ranks))) for ranks in {*groups, *also}
        }
        new = sorted(ranks for ranks, key in keys.items() if key not in self._said)
        for ranks in new:
            schedules.update(zip(ranks, _gather(ranks, "pairing", own), strict=True))
        _simulate(schedules)
        self._said.update((keys[ranks], []) for ranks in new)
        self._checked = graph


def _gather(ranks: Ranks, topic: str, own: Any) -> list[Any]:
    try:
        replies = comm.group_of(ranks).gather_json({"program": topic, "says": own})
    except CommError as error:
        raise CommError(
            f"rank {comm.rank()} has a new static program with collectives on ranks {list(ranks)}, but they do not all"
            f" have one to pair with it. Each must call its static function at this point.\n{error}"
        ) from None
    if any(not isinstance(reply, dict) or reply.get("program") != topic for reply in replies):
        raise CommError(f"ranks {list(ranks)} did not all trace anew. Give them the same arguments and Python state.")
    return [reply["says"] for reply in replies]


def _simulate(schedules: Mapping[int, list[Entry]]) -> None:
    """Run the schedules in lockstep, and raise on a deadlock. A rank that has none is assumed to match."""
    queues = {rank: deque(entries) for rank, entries in sorted(schedules.items())}
    in_flight: dict[tuple[int, int], list[Entry]] = defaultdict(list)

    def advance(rank: int) -> bool:
        ranks, text, _, role = entry = queues[rank][0]
        involved = [rank] if role else [member for member in ranks if member in queues]
        if role == "send" and ranks[0] in queues:
            in_flight[rank, ranks[0]].append(entry)
        elif role == "recv" and ranks[0] in queues:
            waiting, tag = in_flight[ranks[0], rank], text.rpartition(" ")[2]
            message = next((sent for sent in waiting if sent[1].endswith(" " + tag)), None)
            if message is None or message[1].removeprefix("send") != text.removeprefix("recv"):
                return False
            waiting.remove(message)
        elif not all(queues[member] and queues[member][0][:2] == [ranks, text] for member in involved):
            return False
        for member in involved:
            queues[member].popleft()
        return True

    while any(queue and advance(rank) for rank, queue in queues.items()):
        pass
    unread = [(sender, entry) for (sender, _), entries in in_flight.items() for entry in entries]
    if unread or any(queues.values()):
        lines = [f"  rank {rank}: {_line(queue[0]) if queue else 'no more calls'}" for rank, queue in queues.items()]
        lines += [f"  nobody receives from rank {sender}: {_line(entry)}" for sender, entry in unread]
        raise CommError(
            "the ranks' programs have collectives that do not pair up, so none was run. They would stop here:\n"
            + "\n".join(lines)
            + "\nEvery rank of a group must make the same calls in the same order. Look for code that only some run."
        )


def _line(entry: Entry) -> str:
    ranks, text, site, role = entry
    partner = {"send": f"to rank {ranks[0]}", "recv": f"from rank {ranks[0]}"}.get(role, f"on ranks {ranks}")
    return f"{text} {partner}{f' at {site}' if site else ''}"
