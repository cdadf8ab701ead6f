"""A program that starts its own ranks."""

import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def work(rank, world):
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "127.0.0.1", "23170"
    dist.init_process_group("gloo", rank=rank, world_size=world)
    x = torch.ones(2, device=torch.device("cuda" if torch.cuda.is_available() else "cpu")) * rank
    dist.all_reduce(x)
    if rank == 0:
        print(x.tolist(), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.spawn(work, args=(3,), nprocs=3, join=True)
    for rank in range(1):
        process = mp.get_context("spawn").Process(target=work, args=(rank, 1))
        process.start()
        process.join()
