"""Save a tensor-parallel job on two ranks, and resume it in other forms."""

import io
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from showing import show
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save, torch_save_to_dcp
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from training import build, train


class Job(Stateful):
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), lr=0.05)

    def state_dict(self):
        return dict(zip(("model", "optimizer"), states.get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, state):
        given = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        states.set_state_dict(self.model, self.optimizer, **given)

    def train(self):
        return train(self.model, self.optimizer)


def loaded(state, folder="first", **options):
    dcp.load(state, checkpoint_id=folder, **options)
    return state


dist.init_process_group("gloo")
rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
job = Job(build(mesh))
job.train()
extras = {"step": 2, "log": io.BytesIO(b"ab"), "seen": {1: [torch.ones(1), 5], 2: (3, 4)}, f"rank{rank}": rank}
described = dcp.save({"job": job, **extras}, checkpoint_id="first")
show("saved", sorted(described.state_dict_metadata), os.path.isfile("first/.metadata"))
show("described", dcp.FileSystemReader("first").read_metadata().state_dict_metadata["job.model.0.weight"].size)

for model in (build(mesh), build(), DistributedDataParallel(build())):
    show("resumed", loaded({"job": Job(model)})["job"].train())
show("by dotted name", loaded({"job.model.2.bias": torch.zeros(4, dtype=torch.float64), "step": None}))
show("only what is asked", loaded({"seen": {"1": [torch.zeros(1)]}, "job": {}, f"rank{1 - rank}": None}))
show("stream", loaded({"log": io.BytesIO()})["log"].getvalue())
show("partial", loaded({"step": 0, "new": 5}, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)))
try:
    loaded({"new": torch.ones(1)})
except dcp.CheckpointException:
    show("a missing key is an error")

writer, group = dcp.FileSystemWriter("second"), dist.new_group(backend="gloo")
saving = dcp.async_save({"model": job.model, "optimizer": job.optimizer}, storage_writer=writer, process_group=group)
job.train()
show("in the background", len(saving.result().state_dict_metadata))
fresh = Job(build(mesh))
loaded({"model": fresh.model, "optimizer": fresh.optimizer}, "second")
show("an optimizer with no state asks for none", fresh.train())

gathering = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
spreading = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
weights, moments = states.get_state_dict(job.model, job.optimizer, options=gathering)
show("whole", weights)
states.set_model_state_dict(fresh.model, weights, options=spreading)
states.set_optimizer_state_dict(fresh.model, fresh.optimizer, moments, options=spreading)
show("spread", fresh.train())

if rank == 0:
    dcp_to_torch_save("second", "all.pt")
    torch_save_to_dcp("all.pt", "third")
dist.barrier()
dist.destroy_process_group()
show("alone", loaded({"model": build().state_dict()}, "third"))
