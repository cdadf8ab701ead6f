"""What fingerprints add to the small GPT's step. Users cannot turn them off, so this reaches inside to do it."""

from collections.abc import Callable

import small_gpt
import torch
from small_gpt import COLUMNS, GPT, ROWS, training_step
from timing import in_turns, on_two_ranks, say

import oarlock as ol
from oarlock.tensor.dispatch import dispatcher
from oarlock.tensor.dispatch.fingerprints import fingerprinted


class UncheckedMesh(ol.ProcessMesh):
    """Its tensors are compared in no collective, backward pass or step. Being unequal, it shares no cached plan."""

    compares_ranks = False
    __eq__, __hash__ = object.__eq__, object.__hash__


def without_hashing(step: Callable[[], object]) -> Callable[[], object]:
    step()
    hashed = {op: op.enter_eagerly for op in dispatcher._ops.values() if op.enter is fingerprinted}

    def run() -> None:
        for op in hashed:
            op.enter_eagerly = op.run
        step()
        for op, enter in hashed.items():
            op.enter_eagerly = enter

    return run


def tensor_parallel(mesh: ol.ProcessMesh) -> Callable[[], object]:
    plan = {f"*.{name}.*": [ol.Shard(0)] for name in COLUMNS} | {f"*.{name}.weight": [ol.Shard(1)] for name in ROWS}
    return training_step(ol.shard_layer(GPT(), mesh, plan), *small_gpt.batch())


def data_parallel(mesh: ol.ProcessMesh) -> Callable[[], object]:
    rows = [ol.shard_tensor(t, mesh, [ol.Shard(0)]) for t in small_gpt.batch()]
    return training_step(ol.shard_layer(GPT(), mesh), *rows)


if __name__ == "__main__":
    on_two_ranks()
    for build in (tensor_parallel, data_parallel):
        # Two models of each kind, since where a model lies in memory moves its time by about as much.
        steps = {}
        for copy in "12":
            steps["on" + copy] = build(ol.ProcessMesh([0, 1]))
            steps["off" + copy] = without_hashing(build(UncheckedMesh([0, 1])))
        seconds = torch.tensor(list(in_turns(steps, rounds=150, warmup=3).values())).view(2, 2)
        on, off = seconds.mean(0).tolist()
        say(f"{build.__name__:16}{on * 1e3:7.2f} ms with, {off * 1e3:7.2f} ms without: {on / off - 1:+.1%}")
