"""The time that a distributed tensor adds to small operations, beside DTensor's. No operation here communicates."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from timing import in_turns, on_two_ranks, say
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import oarlock as ol


def thirty_operations(x: torch.Tensor, cotangent: torch.Tensor) -> None:
    y = x
    for _ in range(10):
        y = torch.tanh(y * x + x)
    y.backward(cotangent)
    x.grad = None


def workloads(rows: torch.Tensor, weight: torch.Tensor) -> dict:
    leaf, size = rows.detach().requires_grad_(), len(rows)
    return {
        "add": lambda: rows + rows,
        "torch.add": lambda: torch.add(rows, rows),
        "linear": lambda: F.linear(rows, weight),
        "softmax": lambda: torch.softmax(rows, -1),
        "F.softmax": lambda: F.softmax(rows, dim=-1),
        "view": lambda: rows.view(size, 2, 4),
        "30 operations, forward and backward": lambda: thirty_operations(leaf, rows),
    }


def main() -> None:
    on_two_ranks()
    dist.init_process_group("gloo")
    ours, theirs = ol.init_mesh(dp=2), init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    rows, weight = torch.randn(8, 8), torch.randn(8, 8)
    peers = {
        "plain": workloads(rows[:4].clone(), weight),
        "DTensor": workloads(
            distribute_tensor(rows, theirs, [Shard(0)]), distribute_tensor(weight, theirs, [Replicate()])
        ),
        "oarlock": workloads(
            ol.shard_tensor(rows, ours, [ol.Shard(0)]), ol.shard_tensor(weight, ours, [ol.Replicate()])
        ),
    }
    say(f"{'microseconds':38}{'plain':>9}{'DTensor':>9}{'oarlock':>9}   added time, of DTensor's")
    for name in peers["plain"]:
        runs = {peer: work[name] for peer, work in peers.items()}
        plain, dtensor, oarlock = in_turns(runs, rounds=31, calls=10 if "30" in name else 500).values()
        times = "".join(f"{seconds * 1e6:9.1f}" for seconds in (plain, dtensor, oarlock))
        say(f"{name:38}{times}   {(oarlock - plain) / (dtensor - plain):.0%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
