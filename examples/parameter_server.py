"""Fit a line with a parameter server that averages one gradient from every trainer before it answers any.

    oarlock run -n 3 examples/parameter_server.py

Rank 0 serves, and the other ranks train. No thread waits for the batch to fill: `push` returns a future.
"""

import os
import sys
import threading

import torch

from oarlock import rpc

TRUE_WEIGHT = torch.tensor([2.0, -3.0, 0.5])


class Server:
    def __init__(self, trainers: int) -> None:
        self.weight = torch.zeros(3)
        self.trainers = trainers
        self.gradients: list[torch.Tensor] = []
        self.updated = torch.futures.Future()
        self.lock = threading.Lock()

    def pull(self) -> torch.Tensor:
        return self.weight

    @rpc.functions.async_execution
    def push(self, gradient: torch.Tensor) -> torch.futures.Future:
        with self.lock:
            updated = self.updated
            self.gradients.append(gradient)
            if len(self.gradients) == self.trainers:
                self.weight = self.weight - 0.1 * torch.stack(self.gradients).mean(0)
                self.gradients, self.updated = [], torch.futures.Future()
                updated.set_result(self.weight)
        return updated


def train(server: rpc.RRef, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    weight = server.rpc_sync().pull()
    for _ in range(100):
        x = torch.randn(32, 3, generator=generator)
        loss = (x @ weight.requires_grad_() - x @ TRUE_WEIGHT).square().mean()
        weight = server.rpc_sync().push(*torch.autograd.grad(loss, weight))


def main() -> None:
    rank, trainers = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1")) - 1
    if not trainers:
        sys.exit(f"This needs a server and at least one trainer: oarlock run -n 3 {sys.argv[0]}")
    rpc.init_rpc(f"trainer{rank}" if rank else "server")
    if rank == 0:
        server = rpc.RRef(Server(trainers))
        torch.futures.wait_all([rpc.rpc_async(n, train, args=(server, n)) for n in range(1, trainers + 1)])
        print("weight:", *(f"{value:.3f}" for value in server.local_value().weight))
    rpc.shutdown()


if __name__ == "__main__":
    main()
