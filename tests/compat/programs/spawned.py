"""Starts its own ranks unless a launcher has, and uses a group and RPC side by side."""

import os
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from showing import show
from torch.distributed import rpc
from training import build, train


def square(x):
    return x * x


def main(rank, size):
    dist.init_process_group("gloo", rank=rank, world_size=size)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size)
    losses = torch.stack(train(torch.nn.parallel.DistributedDataParallel(build()), seed=rank)).detach()
    dist.reduce(losses, 0)
    if rank == 0:
        show("losses", losses, rpc.rpc_sync("worker1", square, (losses,)))
    rpc.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    else:
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=sys.argv[1])
        mp.spawn(main, args=(2,), nprocs=2)
