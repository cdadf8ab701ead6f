"""Collectives where Paddle's own differ from PyTorch's. Every rank's view is printed."""

import datetime
import functools

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
rank, world = dist.get_rank(), dist.get_world_size()


def show(label, *values):
    mine = [value.tolist() if isinstance(value, torch.Tensor) else value for value in values]
    everyone = [None] * world
    dist.all_gather_object(everyone, mine)
    if rank == 0:
        print(label, everyone, flush=True)


for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.uint8):
    for op in (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX):
        x = torch.tensor([rank + 1, 3], dtype=dtype)
        dist.all_reduce(x, op)
        show("types", x.double())

x = torch.tensor([rank + 1.0, 6.0])
dist.all_reduce(x, ReduceOp.AVG)
show("average", x)
x = torch.tensor([rank == 0, True])
dist.broadcast(x, world - 1)
show("bool", x)
x = torch.tensor(rank + 0.5)
show("scalar", dist.all_reduce(x), x)
x = torch.arange(6.0).view(2, 3) + rank
dist.all_reduce(x[1])
dist.all_reduce(x[0, 1])
show("views", x)
x = torch.zeros(world * 2)
dist.all_gather(list(x.chunk(world)), torch.full((2,), rank + 1.0))
show("chunks", x)

start = functools.partial(dist.all_reduce, async_op=True)
x = torch.ones(2) * rank
work = start(x)
show("handles", work.wait(), work.is_completed(), x, dist.barrier(async_op=True).wait())

weight = torch.tensor([1.0, 2.0 + rank], requires_grad=True)
dist.broadcast(weight.data, 0)
for _ in range(2):
    (weight * weight * (rank + 1)).sum().backward()
    dist.all_reduce(weight.grad)
    for grad in [weight.grad]:
        grad /= 4
    with torch.no_grad():
        weight -= 0.125 * weight.grad
    weight.grad.zero_()
show("training", weight, weight.requires_grad)

x = torch.zeros(world * 2, dtype=torch.int64)
dist.all_gather_into_tensor(x, torch.tensor([rank, 7]))
show("into tensor", x)
y = torch.zeros(2, dtype=torch.int64)
dist.reduce_scatter_tensor(y, x + rank)
show("reduce_scatter_tensor", y)
dist.reduce_scatter(y, list((x * rank).split(2)), op=ReduceOp.MAX)
show("reduce_scatter", y)
dist.all_to_all_single(x, torch.arange(world * 2) + 10 * rank)
show("all_to_all_single", x)
x = torch.zeros(world * rank)
dist.all_to_all_single(x, torch.arange(float(sum(range(world)))) + 10 * rank, [rank] * world, list(range(world)))
show("uneven", x)

parts = [torch.zeros(1) for _ in range(world)] if rank == 1 else None
dist.gather(torch.tensor([rank * 2.0]), parts, dst=1)
x = torch.zeros(1)
dist.scatter(x, parts and parts[::-1], 1)
show("gather and scatter", x)

x, y = torch.full((50000,), float(rank)), torch.zeros(50000)
works = [dist.isend(x, (rank + 1) % world), dist.irecv(y, (rank - 1) % world)]
for work in works:
    work.wait()
show("ring", y[-1])
ops = [dist.P2POp(dist.irecv, y, (rank + 1) % world), dist.P2POp(dist.isend, x, (rank - 1) % world)]
for work in dist.batch_isend_irecv(ops):
    work.wait()
show("batch", y[-1])
x, sender, objects = torch.tensor([rank]), None, [rank, None]
if rank == 0:
    dist.send(x + 5, 1)
    dist.send_object_list(["x", {"y": 1}], 1)
elif rank == 1:
    sender = dist.recv(x, 0)
    dist.recv_object_list(objects, 0)
show("two of the ranks", x, sender, objects)

x, y, senders = torch.zeros(1), torch.zeros(1), []
if rank == 0:
    for _ in range(world - 1):
        senders.append(dist.recv(x, tag=2))
        dist.recv(y, senders[-1], tag=1)
        assert (x.item(), y.item()) == (2 * senders[-1], senders[-1])
else:
    sent = [x + rank, x + 2 * rank]
    for work in [dist.isend(value, 0, tag=tag) for tag, value in enumerate(sent, 1)]:
        work.wait()
show("tags", sorted(senders))

for ranks in ([world - 1], [world - 1, 0]):
    group, x, objects = dist.new_group(ranks), torch.tensor([rank + 1.0]), [torch.tensor([rank])]
    if rank in ranks:
        dist.all_reduce(x, group=group)
        dist.broadcast_object_list(objects, src=world - 1, group=group)
        assert dist.get_global_rank(group, group.rank()) == rank
    show("group", x, objects[0], dist.get_rank(group), dist.get_world_size(group))

found = [None] * world if rank == 0 else None
dist.gather_object({"rank": rank}, found)
show("gather_object", found, dist.get_backend(), dist.get_world_size(dist.group.WORLD))
dist.destroy_process_group()
if rank == 0:
    print(dist.is_initialized())
