"""What stays PyTorch's, on a mesh of two by two: DDP, fully_shard over tensor parallel, samplers and pipelines."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from showing import show
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DistributedSampler
from training import build, train

mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
rank, replica = dist.get_rank(), mesh["dp"].get_local_rank()
show("mesh", mesh["tp"], mesh.get_coordinate(), dist.get_process_group_ranks(mesh.get_group("dp")))
show("sampler", list(DistributedSampler(range(9), seed=1)))

blocks = distribute_tensor(torch.arange(16.0).view(4, 4), mesh, [Shard(0), Shard(1)])
show("blocks", blocks.mean(0), blocks.reshape(-1), blocks @ blocks.redistribute(mesh, [Replicate(), Shard(0)]))
show("on a slice", distribute_tensor(torch.ones(4) * rank, mesh["tp"], [Shard(0)]) * 2)


def average(state, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return dist.all_reduce(bucket.buffer().div_(4), async_op=True).get_future().then(lambda done: done.value()[0])


model = DDP(build())
model.register_comm_hook(None, average)
show("hook", train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1), rank))
model = DDP(build(), find_unused_parameters=True)
with Join([model]):
    show("uneven inputs", train(model, seed=rank, steps=1 + rank % 2))

schedule, losses = ScheduleGPipe(PipelineStage(build(), rank, 4, torch.device("cpu")), 4, torch.dist), []
schedule.step(*[torch.ones(4, 4)] * (rank == 0), target=torch.zeros(4, 4), losses=losses)
show("pipeline", losses)

model = fully_shard(build(mesh["tp"]), mesh=mesh["dp"])
show("fully_shard over tensor parallel", train(model, seed=replica), model[0].weight)
dcp.save(get_model_state_dict(model), checkpoint_id="both")
model = fully_shard(build(), mesh=mesh)
dcp.load(get_model_state_dict(model), checkpoint_id="both")
show("replicated and sharded", train(model, seed=rank))
dist.destroy_process_group()
