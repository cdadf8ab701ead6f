"""The job of test_hosts: four ranks, two on each host. Rank 0 cuts the link at the end."""

import copy
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
import torch

import oarlock as ol
from oarlock import comm

TIMEOUT = 3


def check_collectives(ranks, transport):
    group = comm.group_of(ranks)
    values = [torch.arange(100_000.0) % 97 * (rank + 1) for rank in ranks]
    mine, outs = values[group.index], [torch.empty(100_000) for _ in ranks]
    assert torch.equal(group.summed(mine), sum(values))
    ol.all_gather(outs, mine, group)
    assert all(map(torch.equal, outs, values))
    assert group.transport == transport
    return group


def check_bytes_between_hosts(ranks):
    """Each value crosses the cable once each way. Flat Gloo sends half as much again, or more."""

    def crossed():
        everyone.barrier()
        counts = re.search(r"(?:near|far):(.*)", Path("/proc/self/net/dev").read_text())[1].split()
        everyone.barrier()
        return int(counts[0]) + int(counts[8])

    everyone, whole = comm.group_of((0, 1, 2, 3)), torch.ones(3 << 20)
    group = check_collectives(ranks, "shared memory and gloo") if ol.rank() in ranks else None
    pieces, own = whole.chunk(len(ranks)), whole.new_ones(len(whole) // len(ranks))
    for call, crossings in (
        (lambda: group.all_reduce_(whole), 2),
        (lambda: group.reduce_scatter_into(own, pieces), 1),
        (lambda: group.all_gather_into(pieces, own), 1),
    ):
        before = crossed()
        if group:
            call()
        # TCP sends some packets twice.
        assert crossings <= (crossed() - before) / whole.nbytes < 1.3 * crossings
    assert not group or whole.eq(len(ranks) ** 2).all()


def check_training():
    """Tensor parallel within a host and data parallel across, against one process."""
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 3)).double()
    batches = torch.randn(3, 5, 6).double()
    mesh = ol.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "tp"])
    plan = {"0.*": {"tp": ol.Shard(0)}, "2.weight": {"tp": ol.Shard(1)}}
    sharded = ol.shard_layer(copy.deepcopy(plain), mesh, plan)

    def train(model, batches):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for batch in batches:
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    with ol.record() as log:
        losses = train(sharded, [ol.shard_tensor(batch, mesh, {"dp": ol.Shard(0)}) for batch in batches])
    torch.testing.assert_close(losses, train(plain, batches))
    torch.testing.assert_close([p.full_tensor() for p in sharded.parameters()], list(plain.parameters()))
    assert {comm.group_of(each.ranks).transport for each in log.collectives} == {"shared memory", "gloo"}


def main():
    rank = ol.rank()
    assert ol.world_size() == 4 and len(os.environ["OARLOCK_SECRET"]) == 64
    within = check_collectives((0, 1) if rank < 2 else (2, 3), "shared memory")
    across = check_collectives((rank % 2, rank % 2 + 2), "gloo")
    check_bytes_between_hosts((0, 1, 2, 3))
    check_bytes_between_hosts((0, 2, 1))
    check_training()
    ol.barrier()
    ol.init(timeout=TIMEOUT)
    # One pair is between calls when the link goes, and the other is likely in the middle of one.
    with pytest.raises(ol.CommError, match=rf"(timed out after {TIMEOUT} s waiting for|connection to) rank {rank ^ 2}"):
        for step in range(10**6):
            if rank == 0 and step == 3:
                subprocess.run(["ip", "link", "set", "near", "down"], check=True)
            ol.all_reduce(torch.zeros(1 << 20), group=across)
    ol.init(timeout=100)
    assert within.summed(torch.ones(1)) == 2
    print(f"rank {rank} passed")
    # The launchers need the link in order to finish.
    if rank == 0:
        while not all(os.path.exists(name) for name in ("2", "3")):
            time.sleep(0.05)
        subprocess.run(["ip", "link", "set", "near", "up"], check=True)
    open(str(rank), "w").close()


if __name__ == "__main__":
    main()
