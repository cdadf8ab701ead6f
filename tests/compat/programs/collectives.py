"""Groups, collectives and messages on three ranks, with the liberties that programs take on Gloo."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from showing import show

try:
    dist.get_rank()
except ValueError:
    show("not started", dist.is_initialized())
dist.init_process_group(dist.Backend.GLOO, "env://", timedelta(seconds=60))
rank, size = dist.get_rank(), dist.get_world_size()
show("backend", dist.get_backend(), dist.get_backend_config(), dist.ReduceOp.MAX)


def mine(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape) + 10 * rank


def after(call, tensor, *args, **kwargs):
    call(tensor, *args, **kwargs)
    return tensor


for op in (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.BXOR):
    show("all_reduce", after(dist.all_reduce, mine(3).long(), op))
show("sparse", after(dist.all_reduce, torch.sparse_coo_tensor([[rank]], [1.0], (size,), check_invariants=True)))
show("other shapes", after(dist.broadcast, mine(2, 3) if rank == 0 else torch.zeros(6), 0))
show("scalar and vector", after(dist.all_reduce, torch.tensor(3.0) if rank == 0 else torch.ones(1)))
show("one tensor three times", after(dist.all_gather, [torch.zeros(2)] * size, mine(2)))
show("scatter", after(dist.scatter, torch.zeros(2), list(mine(size, 2)) if rank == 1 else None, src=1))
show("reduce_scatter", after(dist.reduce_scatter, torch.zeros(2), list(mine(size, 2)), op=dist.ReduceOp.MAX))
show("reduce_scatter_tensor", after(dist.reduce_scatter_tensor, torch.zeros(2), mine(2 * size)))
show("uneven", after(dist.all_to_all_single, torch.zeros(3 * rank + 3), mine(6), [rank + 1] * 3, [1, 2, 3]))
pieces = [torch.zeros(2) for _ in range(size)] if rank == 1 else None
dist.gather(mine(2), pieces, dst=1)
show("gather", pieces)

weight = torch.ones(2, requires_grad=True)
after(dist.all_reduce, (weight * mine(2)).sum().sqrt()).backward()
show("a write that autograd does not see", weight.grad)
x = mine(size).requires_grad_()
(torch.cat(differentiable.all_gather(differentiable.all_reduce(x))).square().sum() * (rank + 1)).backward()
show("differentiable", x.grad)

works = [dist.all_reduce(mine(2, 2), async_op=True), dist.all_gather_into_tensor(mine(3), mine(1), async_op=True)]
show("handles", [(work.wait(), work.is_completed(), isinstance(work, dist.Work)) for work in works])
show("future", works[0].get_future().then(lambda future: future.value()[0] * 2).wait())

passed = torch.zeros(2)
ring = [dist.P2POp(dist.isend, mine(2), (rank + 1) % size), dist.P2POp(dist.irecv, passed, (rank - 1) % size)]
for work in dist.batch_isend_irecv(ring):
    work.wait()
show("ring", passed)
if rank == 0:
    for work in [dist.isend(mine(2, 3), 1, tag=5), dist.isend(torch.ones(1), dst=1, tag=6)]:
        work.wait()
    dist.send_object_list(["a", {1: 2}], dst=1)
elif rank == 1:
    show("tags", dist.recv(torch.zeros(1), tag=6), after(dist.recv, torch.zeros(6), 0, tag=5))
    show("objects", after(dist.recv_object_list, [None, None], src=0))
objects = [None] * size if rank == 0 else None
dist.gather_object((rank, mine(1)), objects)
show("gather_object", objects)

ends = dist.new_group([2, 0], backend="gloo")
show("ends", dist.get_rank(ends), dist.get_world_size(ends))
if rank != 1:
    show("in a group", after(dist.broadcast, mine(1), group_src=1, group=ends), dist.get_global_rank(ends, 1))
    dist.monitored_barrier(ends, timeout=timedelta(seconds=60))
own, _ = dist.new_subgroups_by_enumeration([[0], [1, 2]])
show("enumerated", after(dist.all_reduce, mine(1), group=own))
backwards = dist.new_group([2, 1, 0], **{"sort_ranks": False} if torch.__version__ >= "2.12" else {})
show("unsorted", after(dist.all_gather, [torch.zeros(1) for _ in range(size)], mine(1), backwards))
ports = [int(os.environ["MASTER_PORT"]) + 1 + rank]
dist.broadcast_object_list(ports)
dist.barrier()
dist.destroy_process_group()

for start in (
    {"init_method": f"file://{os.getcwd()}/meeting", "rank": size - 1 - rank, "world_size": size},
    {"init_method": f"tcp://127.0.0.1:{ports[0]}", "rank": rank, "world_size": size},
    {"store": dist.FileStore("store", size), "rank": rank, "world_size": size},
    {"store": dist.HashStore(), "rank": 0, "world_size": 1},
):
    dist.init_process_group("gloo", **start)
    show("started again", dist.get_rank(), dist.get_world_size(), after(dist.broadcast, mine(1), 0))
    dist.barrier()
    dist.destroy_process_group()
