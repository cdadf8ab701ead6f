"""The models in ../shared/paddle, against what Paddle recorded for them."""

import numpy as np
import pytest
import torch

import oarlock as ol

INFERENCE = [
    *("mlp", "lenet", "resnet", "lstm", "gpt", "transformer_encoder", "deepfm", "wide_deep", "lookup_sparse"),
    *("sequence_pool", "cond", "while_loop", "pir_mlp", "pir_lenet", "pir_transformer_encoder"),
]
TRAINING = ["train_sgd", "train_adam", "train_sparse_sgd", "train_sparse_adam", "train_sparse_adam_lazy"]


def group(arrays, label):
    return {key.split(":", 1)[1]: torch.from_numpy(arrays[key]) for key in arrays if key.startswith(f"{label}:")}


def feeds(arrays, label, lod_label):
    offsets = group(arrays, lod_label)
    return {name: (x, offsets[name]) if name in offsets else x for name, x in group(arrays, label).items()}


def runs(folder):
    arrays = np.load(folder / "io.npz")
    found = [(feeds(arrays, f"in{n}", f"lod{n}"), group(arrays, f"out{n}")) for n in ("", "2", "3")]
    return [(inputs, [want[str(i)] for i in range(len(want))]) for inputs, want in found if inputs]


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", INFERENCE)
def test_outputs_are_paddles(shared, name):
    model, recorded = ol.paddle.load(shared / "paddle" / name / "model"), runs(shared / "paddle" / name)
    assert len(recorded) >= 2
    for inputs, want in recorded:
        close(model(**inputs), want)
        close(model.frozen()(**inputs), want)
        with torch.no_grad():
            close(model(*(inputs[feed] for feed in model.feed_names)), want)
    if name not in ("cond", "while_loop"):
        close(model.program(*(inputs[feed] for feed in model.feed_names)), want)


@pytest.mark.parametrize("name", ["resnet", "lstm", "gpt", "sequence_pool", "cond", "while_loop", "pir_lenet"])
def test_an_export_gives_the_same_outputs_at_other_sizes(shared, name):
    model, recorded = ol.paddle.load(shared / "paddle" / name), runs(shared / "paddle" / name)
    calls = [(tuple(inputs[feed] for feed in model.feed_names), want) for inputs, want in recorded]
    example = max((args for args, _ in calls), key=lambda args: torch.utils._pytree.tree_leaves(args)[0].numel())
    sizes = torch.export.ShapesCollection()
    for x in torch.utils._pytree.tree_leaves(example):
        sizes[x] = [torch.export.Dim.AUTO] * x.dim()
    exported = torch.export.export(model, example, dynamic_shapes=sizes).module()
    for args, want in calls:
        if name == "lstm" and args is not example:
            continue  # torch exports an LSTM for one sequence length
        close(exported(*args), want)


@pytest.mark.parametrize("name", TRAINING)
def test_training_gives_paddles_losses_and_weights(shared, name):
    folder = shared / "paddle" / name
    arrays, model = np.load(folder / "io.npz"), ol.paddle.load(folder)
    model.load_state_dict({key: torch.from_numpy(x) for key, x in np.load(folder / "init.npz").items()})
    assert model.fetch_names == [str(arrays["loss_name"])]
    model(**feeds(arrays, "step0", "lod0"))[0].backward()
    gradients = group(arrays, "grad0")
    close({key: model.get_parameter(key.removesuffix("@GRAD")).grad for key in gradients}, gradients)
    losses = [model.step(**feeds(arrays, f"step{k}", f"lod{k}"))[0] for k in range(len(arrays["loss"]))]
    close(torch.stack(losses), torch.from_numpy(arrays["loss"]).float().reshape(-1))
    close(dict(model.state_dict()), {key: torch.from_numpy(x) for key, x in np.load(folder / "final.npz").items()})


@pytest.mark.ranks(2)
def test_collectives_give_what_two_paddle_processes_gave(shared):
    for name in ("c_broadcast", "c_allreduce_sum", "c_allgather"):
        folder = shared / "paddle" / name
        arrays, model = np.load(folder / "io.npz"), ol.paddle.load(folder)
        for n in ("", "2"):
            if inputs := group(arrays, f"rank{ol.rank()}/in{n}"):
                close(model(**inputs), list(group(arrays, f"rank{ol.rank()}/out{n}").values()))
            assert inputs or n
        assert name[2:].replace("_sum", "").replace("all", "all_") in [step.name for step in model.program.ops]


@pytest.mark.ranks(2)
def test_sharded_models_give_the_same_outputs_and_gradients(shared):
    def split_matrices(name, parameter):
        return [ol.Shard(0 if "conv" in name else 1)] if parameter.dim() > 1 else None

    for name in ("resnet", "gpt", "lstm", "deepfm", "pir_transformer_encoder", "sequence_pool", "while_loop"):
        plain, model = (ol.paddle.load(shared / "paddle" / name) for _ in range(2))
        inputs, want = runs(shared / "paddle" / name)[0]
        got = ol.shard_layer(model, ol.init_mesh(tp=2), split_matrices)(**inputs)
        close([x.full_tensor() if ol.is_dist(x) else x for x in got], want)
        for outputs in (got, plain(**inputs)):
            sum(x.sin().mean() for x in outputs if x.requires_grad).backward()
        close([x.grad.full_tensor() for x in model.parameters()], [x.grad for x in plain.parameters()])


@pytest.mark.ranks(2)
def test_model_parallel_operators(shared):
    folder, rank = shared / "paddle", ol.rank()
    identity = ol.paddle.load(folder / "c_identity")
    concat, split = (ol.paddle.load(folder / name / f"main.rank{rank}") for name in ("c_concat", "c_split"))
    (feed,) = identity._translation.feeds
    shape = [abs(size) for size in feed.shape]
    xs = [torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed in (0, 1)]
    close(identity(xs[rank]), [2 * xs[rank] + 1])
    close(concat(xs[rank]), [2 * torch.cat(xs, -1) + 1])
    close(split(xs[0]), [2 * xs[0].chunk(2, -1)[rank] + 1])
    with pytest.raises(ol.CommError, match="saved for member"):
        ol.paddle.load(folder / "c_split" / f"main.rank{1 - rank}")(xs[0])
