"""Distributed tensors on a mesh of two dimensions, with gradients."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor


def show(label, *values):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, [v.tolist() if isinstance(v, torch.Tensor) else v for v in values])
    if dist.get_rank() == 0:
        print(label, everyone, flush=True)


dist.init_process_group("gloo")
rank = dist.get_rank()
grid = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
mesh = grid["tp"]
show("mesh", grid.size(), grid.size(1), grid.ndim, grid.get_local_rank("dp"), mesh.get_local_rank(), mesh.mesh)
total = torch.tensor([rank + 1])
dist.all_reduce(total, group=grid.get_group("tp"))
show("group", total)

whole = torch.arange(16.0).reshape(4, 4)
x = distribute_tensor(whole + rank, grid, [Shard(0), Shard(-1)])
show("from rank 0", x.to_local(), list(x.shape), isinstance(x, DTensor), isinstance(whole, DTensor))
show("described", x.placements == (Shard(0), Shard(1)), x.placements[1].dim, x.device_mesh == grid)
for placements in ([Replicate(), Shard(0)], [Shard(1), Shard(0)], [Replicate(), Replicate()]):
    show("moved", x.redistribute(grid, placements).to_local())

pending = DTensor.from_local(whole * (rank + 1), mesh, [Partial("sum")])
show("partial", pending.redistribute(placements=[Shard(1)]).to_local(), pending.full_tensor())
show("joined", DTensor.from_local(whole[:1] + rank, mesh, [Shard(0)], run_check=False).full_tensor())

up = distribute_tensor((whole / 4).requires_grad_(), mesh, [Shard(1)])
down = distribute_tensor((whole / 8).requires_grad_(), mesh, [Shard(0)])
batch = distribute_tensor(torch.ones(2, 4), mesh)
out = torch.relu(batch @ up) @ down
show("product", out.placements[0].is_partial(), batch.placements[0].is_replicate(), (out * 2 + 1).full_tensor())
(out.full_tensor() ** 2).sum().backward()
show("gradients", up.grad.full_tensor(), down.grad.full_tensor())
with torch.no_grad():
    up -= up.grad / 1024
show("step", up.full_tensor(), up.sum().full_tensor())
dist.destroy_process_group()
