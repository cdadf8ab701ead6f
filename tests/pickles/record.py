"""Record what users pickle, with a release installed: `PYTHONPATH=. oarlock run -n 2 record.py FOLDER`."""

import contextlib
import pickle
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import oarlock as ol
from tests.paddle import build

X = torch.linspace(-1, 1, 16).view(2, 8)
IDS = torch.tensor([7, -3, 7])


def network():
    model = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).sin().view_as(parameter)
    return model


def step(model, optimizer):
    optimizer.zero_grad()
    loss = model(X).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def table():
    made = ol.sparse.Table(4, ol.sparse.Adam(lr=0.1), ol.sparse.CtrAccessor())
    made.push(IDS, X.view(4, 4)[:3])
    return made


def write_clicks():
    Path("clicks.csv").write_text("label,I1,C1\n1,2,ab\n0,3,cd\n")


def gathering_plan(mesh):
    """Eager dispatch would reshard the two rows, not the weight."""
    plan = ol.plan(network(), mesh, X)
    plan.inputs["input"], plan.parameters["0.weight"] = [ol.Shard(0)], [ol.Shard(0)]
    site = sys.modules[ol.Plan.__module__].Site("0", "linear", 0)
    plan.moves = {site: [[ol.Shard(0)], [ol.Replicate()], [ol.Replicate()]]}
    return plan


def located():
    """Reports and programs name source files, and the name of this model's is the same on every machine."""
    code, names = "class Model(nn.Linear):\n def forward(self, x): return super().forward(x)", {"nn": nn}
    exec(compile(code, "model.py", "exec"), names)
    return names["Model"](8, 3)


def sharded_things(mesh):
    model = ol.shard_layer(network(), mesh)
    optimizer = ol.shard_optimizer(torch.optim.Adam(model.parameters(), 0.1), stage=3)
    step(model, optimizer)
    return {"planned": ol.shard_layer(network(), mesh, gathering_plan(mesh)), "zero": (model, optimizer)}


def whole_things(mesh):
    write_clicks()
    build.legacy_mlp(Path("mlp"))
    with ol.record() as log:
        ol.all_reduce(torch.ones(2), op=ol.ReduceOp.MAX)
    explained = ol.explain(ol.shard_layer(located(), mesh, {"weight": [ol.Shard(1)]}), X)
    compat, sparse = ol.compat, ol.sparse
    return {
        "attr": ol.DistAttr(mesh, ["dp", None]),
        "plan": gathering_plan(mesh),
        "speeds": ol.Speeds(latency={"dp": 1.0}),
        "report": (explained, str(explained)),
        "loader": ol.shard_dataloader([X], mesh),
        "log": (log, ol.ReduceOp.MAX),
        "static": ol.to_static(network()),
        "ops": ol.static.trace(located().requires_grad_(False), X).ops,
        "embeddings": (sparse.Embedding(table()), sparse.EmbeddingBag(table())),
        "sparse optimizers": [kind(0.5) for kind in (sparse.SGD, sparse.Adagrad, sparse.RowwiseAdagrad)],
        "accessor": sparse.CtrAccessor(),
        "click logs": [sparse.ClickLog("clicks.csv"), *sparse.ClickLog("clicks.csv").batches(2)],
        "paddle": ol.paddle.load("mlp"),
        "rpc": (ol.rpc.RpcBackendOptions(rpc_timeout=7), ol.rpc.WorkerInfo("a", 1), ol.rpc.BackendType.TENSORPIPE),
        "styles": (compat.ColwiseParallel(), compat.RowwiseParallel(), compat.SequenceParallel()),
        "writer": compat.checkpoint.FileSystemWriter("folder"),
    }


def exported():
    """Functions and classes, which are pickled by name: a `functools.partial` or a config may hold any."""
    modules = [ol, ol.rpc, ol.sparse, ol.static, ol.checkpoint, ol.paddle, ol.ops, ol.compat]
    things = {f"{m.__name__}:{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {name: thing for name, thing in things.items() if getattr(thing, "__module__", "").startswith("oarlock")}


if __name__ == "__main__":
    folder, mesh = Path(sys.argv[1]).resolve(), ol.init_mesh(dp=2)
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        torch.save(sharded_things(mesh), folder / f"rank-{ol.rank()}.pt")
        whole = whole_things(mesh)
    if ol.rank() == 0:
        (folder / "whole.pkl").write_bytes(pickle.dumps(whole))
        (folder / "names.pkl").write_bytes(pickle.dumps({k: v for k, v in exported().items() if callable(v)}))
