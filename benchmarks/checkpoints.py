"""distilgpt2 on two ranks: the peak memory of a sharded load, and save and load beside `torch.distributed.checkpoint`.

The arguments "memory" and "time" each choose one half. Files go to the temporary folder, which TMPDIR chooses.
"""

import functools
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from huggingface_hub import snapshot_download
from timing import in_turns, say
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import oarlock as ol

PLAN = {
    "*.c_attn.*": [ol.Shard(-1, groups=3, unit=64)],
    "*.c_fc.*": [ol.Shard(-1)],
    "*.c_proj.weight": [ol.Shard(0)],
    "*.wte.weight": [ol.Shard(0)],
}
OURS = "oarlock"
WRITERS = {"DCP": {}, "DCP, 2 threads": {"thread_count": 2}}


def download() -> str:
    return snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])


def status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure_memory(hub: str, source: str, copy: str) -> None:
    """From a process that has joined its job and imported the model's class, to one that holds its part."""
    config, kind = transformers.AutoConfig.from_pretrained(hub), transformers.GPT2LMHeadModel
    mesh = ol.init_mesh(tp=2)
    ol.barrier()
    idle = status("VmRSS")
    if source == "from_pretrained":
        model = ol.shard_layer(kind.from_pretrained(hub), mesh, PLAN)
    else:
        with torch.device("meta"):
            model = kind(config)
        ol.shard_layer(model, mesh, PLAN)
        ol.load_state_dict(model, hub if source == "safetensors" else copy)
    figures = torch.tensor([status("VmHWM") - idle, sum(p.to_local().nbytes for p in model.parameters())])
    ol.all_reduce(figures, ol.ReduceOp.MAX)
    peak, held = (figures / sum(p.nbytes for p in model.parameters())).tolist()
    say(f"  {source:18}peak {peak:6.1%}   kept {held:6.1%}")
    if source == "safetensors":
        ol.save_state_dict(model, copy)


def training_state(hub: str) -> dict[str, torch.Tensor]:
    """The weights, with a tied one once, and two tensors of Adam's beside each."""
    torch.manual_seed(0)
    weights = {name: p.detach() for name, p in transformers.GPT2LMHeadModel.from_pretrained(hub).named_parameters()}
    return weights | {
        f"{kind}.{name}": torch.rand_like(p) for name, p in weights.items() for kind in ("mean", "square")
    }


def placed(whole: dict[str, torch.Tensor], dim: int | None) -> tuple[dict[str, Any], dict[str, DTensor]]:
    """The same shards for both libraries. Each is split along `dim`, or along its last if it has fewer."""
    mesh, device_mesh = ol.init_mesh(dp=2), dist.init_device_mesh("cpu", (2,))
    ours, theirs = {}, {}
    for name, tensor in whole.items():
        own = None if dim is None else min(dim, tensor.ndim - 1)
        ours[name] = ol.shard_tensor(tensor, mesh, [ol.Replicate() if own is None else ol.Shard(own)])
        placements = [Replicate() if own is None else Shard(own)]
        theirs[name] = distribute_tensor(tensor.clone(), device_mesh, placements, src_data_rank=None)
    return ours, theirs


def write_raw(state: dict[str, Any], folder: Path) -> None:
    with open(folder / f"raw{ol.rank()}", "wb") as file:
        for tensor in state.values():
            file.write(tensor.to_local().numpy().data)
        file.flush()
        os.fsync(file.fileno())


def from_disk(load: Callable[[], object], folder: Path) -> None:
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    ol.barrier()
    load()


def report(title: str, peers: dict[str, Callable[[], object]], rounds: int = 5) -> None:
    seconds = in_turns(peers, rounds, warmup=1)
    best = min(took for peer, took in seconds.items() if peer.startswith("DCP"))
    figures = ", ".join(f"{peer} {took * 1e3:.0f}" for peer, took in seconds.items())
    say(f"  {title:34}{seconds[OURS] / best:5.2f}x DCP's time   ({figures} ms)")


def compare(whole: dict[str, torch.Tensor], folder: Path) -> None:
    say(f"{len(whole)} tensors of {sum(t.nbytes for t in whole.values()) / 1e6:.0f} MB in all, saved split by rows")
    ours, theirs = placed(whole, 0)
    numbers = itertools.count()

    def save(peer: str, is_new: bool) -> None:
        path = folder / (f"new/{next(numbers)}" if is_new else peer)
        if peer == OURS:
            ol.save_state_dict(ours, path)
        else:
            dcp.save(theirs, storage_writer=dcp.FileSystemWriter(path, **WRITERS[peer]))

    saves: dict[str, Callable] = {peer: functools.partial(save, peer, False) for peer in (OURS, *WRITERS)}
    report("save over the last", saves | {"bare write and fsync": lambda: write_raw(ours, folder)})
    report("save to a new folder", {peer: functools.partial(save, peer, True) for peer in (OURS, "DCP")}, rounds=3)
    if ol.rank() == 0:
        shutil.rmtree(folder / "new")
    for title, dim in (("by rows", 0), ("by columns", 1), ("whole", None)):
        ours, theirs = placed({name: torch.zeros_like(tensor) for name, tensor in whole.items()}, dim)
        loads = {
            OURS: functools.partial(ol.load_state_dict, ours, folder / OURS),
            "DCP": functools.partial(dcp.load, theirs, checkpoint_id=folder / "DCP"),
        }
        report(f"load {title}", loads)
        for name, tensor in whole.items():
            assert torch.equal(ours[name].full_tensor(), tensor)
            assert torch.equal(ours[name].to_local(), theirs[name].to_local())
        if dim == 0:
            cold = {peer: functools.partial(from_disk, load, folder / peer) for peer, load in loads.items()}
            report(f"load {title}, with no page cache", cold)


def measure_time(hub: str, folder: str) -> None:
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    dist.init_process_group("gloo")
    whole = training_state(hub)
    compare({name: tensor for name, tensor in whole.items() if name.startswith("transformer.")}, Path(folder))
    compare(whole, Path(folder))
    dist.destroy_process_group()


def job(*arguments: str) -> None:
    command = [sys.executable, "-c", "from oarlock.cli import main; main()", "run", "-n", "2", __file__]
    subprocess.run([*command, *arguments], env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)


def main() -> None:
    if "RANK" in os.environ:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        {"memory": measure_memory, "time": measure_time}[sys.argv[1]](*sys.argv[2:])
        return
    hub, halves = download(), sys.argv[1:] or ["memory", "time"]
    with tempfile.TemporaryDirectory() as folder:
        if "memory" in halves:
            print("memory of the fuller rank above the idle process, as a share of the weights' size", flush=True)
            for source in ("safetensors", "checkpoint", "from_pretrained"):
                job("memory", hub, source, f"{folder}/copy")
        if "time" in halves:
            job("time", hub, folder)


if __name__ == "__main__":
    main()
