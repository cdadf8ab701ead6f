"""DTensors on two ranks: how they are made, printed, moved, drawn and differentiated."""

import io

import torch
import torch.distributed as dist
import torch.distributed.tensor as dtensor
import torch.nn.functional as F
from showing import show
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.experimental import local_map

mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("x",))
rank = dist.get_rank()
torch.manual_seed(0)
full = torch.randn(4, 2)
own = full * (rank + 1)
rows, columns, copies = (distribute_tensor(full.clone(), mesh, [p]) for p in (Shard(0), Shard(1), Replicate()))

print(rows, nn.Parameter(rows), rows.sum(), isinstance(rows, DTensor), rows.device_mesh)
if rank == 0:  # none of these communicates
    print(
        [x.to_local().item() for x in (rows.sum(), rows.mean(), rows.norm(), rows.prod())],
        (columns @ columns.t()).shape,
    )
show("sources", [distribute_tensor(own, mesh, [Shard(-1)], src_data_rank=source) for source in (0, 1, None)])
show("parts", [DTensor.from_local(own, mesh, [p]) for p in (Shard(1), Partial(), Partial("max"), Partial("avg"))])
show("checked", DTensor.from_local(own.clone(), mesh, [Replicate()], run_check=True))
show("uneven", DTensor.from_local(torch.ones(2 - rank), mesh, [Shard(0)], shape=torch.Size([3]), stride=(1,)))
with mesh:
    show("factories", dtensor.ones(3, 2, placements=[Shard(0)]), dtensor.full((3,), 7), dtensor.zeros(1))
show("moves", [(columns @ columns.t()).redistribute(mesh, [p]) for p in (Shard(0), Shard(1), Replicate())])
show("loss", F.cross_entropy(rows, distribute_tensor(torch.tensor([0, 1, 1, 0]), mesh, [Shard(0)])).full_tensor())
show("bias", F.linear(columns, columns, distribute_tensor(torch.ones(4), mesh)))
show("a norm's terms", rows.norm(), rows / rows.norm())
show("in place", DTensor.from_local(own.clone(), mesh, [Partial()]).add_(copies), rows.clone().add_(columns))
show("local_map", local_map(torch.mm, [Partial()], ([Shard(1)], [Shard(0)]))(columns, columns.t()))
show("outside", distribute_tensor(full, DeviceMesh("cpu", [1]), [Shard(0)]))

torch.manual_seed(rank)
show("random", torch.rand_like(rows), nn.init.kaiming_uniform_(columns.clone()), F.dropout(rows), torch.rand(1))

for use in (
    lambda x: x.to_local(grad_placements=[Partial()]).sum() * (rank + 1),
    lambda x: (rows @ x.t()).square().mean(),
    lambda x: (x.redistribute(mesh, [Shard(1)]).to_local() * (rank + 1)).sum(),
    lambda x: (x * rows).norm().full_tensor(),
):
    leaf = copies.clone().requires_grad_()
    use(leaf).backward()
    show("gradient", leaf.grad.full_tensor())

file = io.BytesIO()
torch.save(rows, file)
show("saved", torch.load(io.BytesIO(file.getvalue())) + columns)


def split_weight(name, module, device_mesh):
    if name == "0":
        module.weight = nn.Parameter(distribute_tensor(module.weight, device_mesh, [Shard(0)]))


model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2))
distribute_module(model, mesh, split_weight, lambda _, x, on: DTensor.from_local(x[0], on, [Shard(0)]))
model(own).square().sum().backward()
show("module", model(own), [p.grad.full_tensor() for p in model.parameters()])
dist.destroy_process_group()
