"""A checkpoint of a model with a table of 302 MB: peak resident memory and time, to save and to load.

Each form runs in a fresh process. An argument gives other megabytes. Files go to the folder that TMPDIR chooses.
"""

import contextlib
import copy
import ctypes
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import oarlock as ol
from oarlock import sparse

DIM = 32
ROW_BYTES = 2 * 4 * DIM + 8
FORMS = {
    "the module": lambda model: model,
    "its state_dict()": lambda model: model.state_dict(),
    "rows on disk": lambda model: model,
    "a full copy": lambda model: copy.deepcopy(model.state_dict()),
}


def status(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith(field))


@contextlib.contextmanager
def measured(what: str) -> Iterator[None]:
    ctypes.CDLL(None).malloc_trim(0)  # or the peak would hide in memory that was freed earlier
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, start = status("VmRSS"), time.perf_counter()
    yield
    print(f"  {what:24}{time.perf_counter() - start:6.2f} s   peak {status('VmHWM') - before:+5.0f} MB", flush=True)


def model_of(rows: int, **options: Any) -> nn.Sequential:
    table = sparse.Table(DIM, **options)
    for ids in torch.arange(rows).split(50_000):
        table.pull(ids)
    return nn.Sequential(sparse.Embedding(table), nn.Linear(DIM, 1))


def run(form: str, rows: int, folder: Path) -> None:
    torch.set_num_threads(1)
    options = {"folder": folder / "cold", "memory": rows * ROW_BYTES // 5} if form == "rows on disk" else {}
    small = model_of(10)
    ol.save_state_dict(small, folder / "small")  # imports and compiles
    ol.load_state_dict(small, folder / "small")
    model = model_of(rows, **options)
    print(f"{form}:", flush=True)
    with measured("save"):
        ol.save_state_dict(FORMS[form](model), folder / "first")
    if form == "a full copy":
        return
    model(torch.randperm(rows)[: rows // 100]).sum().backward()
    model[0].table.flush()
    with measured("save 1% incrementally"):
        ol.save_state_dict(FORMS[form](model), folder / "second", incremental=True)
    fresh = model_of(0, **options)
    with measured("load, with the new rows"):
        ol.load_state_dict(FORMS[form](fresh), folder / "second")
    assert len(fresh[0].table) == rows


def compaction(folder: Path) -> None:
    table, sizes = sparse.Table(8), []
    table.pull(torch.arange(1000))
    for _ in range(61):
        table.save(folder, incremental=True)
        sizes.append(sum(path.stat().st_size for path in folder.iterdir()) / 1e3)
        table.push(torch.randperm(1000)[:600], torch.ones(600, 8))
    print(f"A save of {sizes[0]:.0f} KB, and 60 incremental ones of 60% of its rows: at most {max(sizes):.0f} KB")


if __name__ == "__main__":
    megabytes = float(sys.argv[1]) if sys.argv[1:] else 302
    print(f"A table of {megabytes:.0f} MB. Peaks are above the memory at the start of the call.", flush=True)
    for name in FORMS:
        with tempfile.TemporaryDirectory() as scratch:
            arguments = name, int(megabytes * 1e6 / ROW_BYTES), Path(scratch)
            process = multiprocessing.get_context("fork").Process(target=run, args=arguments)
            process.start()
            process.join()
            assert process.exitcode == 0
    with tempfile.TemporaryDirectory() as scratch:
        compaction(Path(scratch))
