"""Two trainers, under DDP, whose first layers live on a server."""

import os
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
from showing import show
from torch import nn
from torch.distributed import rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer


class Adder:
    """Answers both trainers once both have called."""

    def __init__(self):
        self.terms, self.total, self.lock = [], torch.futures.Future(), threading.Lock()

    @rpc.functions.async_execution
    def add(self, term):
        with self.lock:
            self.terms.append(term)
            if len(self.terms) == 2:
                self.total.set_result(sum(self.terms))
        return self.total


ADDER = Adder()


def adder():
    return ADDER


def layer(phase):
    made = nn.Linear(3, 3)
    for parameter in made.parameters():
        parameter.data = torch.arange(parameter.numel()).view(parameter.shape).add(phase).sin() / 2
    return made


def train(rank, group):
    server = rpc.remote(to="server", func=adder)
    show("proxy", server.owner(), server.rpc_async(timeout=60).add(torch.ones(2) + rank).wait())
    show("chained", rpc.rpc_async(2, torch.add, (torch.ones(1), 2)).then(lambda done: done.wait() * 2).wait())
    try:
        rpc.rpc_sync("server", time.sleep, args=(0.3,), timeout=0.01)
    except RuntimeError:
        show("timed out")

    far = RemoteModule("server/cpu", layer, args=(rank,))
    near = nn.parallel.DistributedDataParallel(layer(5), process_group=group)
    near.module.bias.register_hook(lambda gradient: gradient * 2)
    parameters = far.remote_parameters() + [rpc.RRef(p) for p in near.parameters()]
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, momentum=0.9, **[{"lr": 0.1}, {}][rank])
    for _ in range(3):
        with dist_autograd.context() as context:
            loss = near(far(torch.ones(1, 3) + rank)).square().mean()
            dist_autograd.backward(context, [loss])
            show("step", loss, dist_autograd.get_gradients(context)[near.module.bias], near.module.bias.grad)
            optimizer.step(context)


rank = int(os.environ["RANK"])
options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=4, _transports=["uv"])
options.init_method = f"file://{os.getcwd()}/meeting"
rpc.init_rpc("server" if rank == 2 else f"trainer{rank}", rpc.BackendType.TENSORPIPE, rank, 3, options)
dist.init_process_group("gloo")
trainers = dist.new_group([0, 1])
if rank < 2:
    train(rank, trainers)
rpc.shutdown()
dist.destroy_process_group()
