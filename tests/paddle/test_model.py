"""Loaded models as PyTorch modules, on small programs whose answers plain PyTorch gives."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import oarlock as ol
from oarlock.paddle import FeedError
from tests.paddle import build
from tests.paddle.build import WEIGHTS, binary, mlp_oracle, op, pir_op, save, seeded, unary, value, var

both_formats = pytest.mark.parametrize("make", [build.legacy_mlp, build.pir_mlp])
X, TARGET = seeded(0, 5, 4), seeded(9, 5, 3)


def train(forward, parameters):
    optimizer, losses = torch.optim.Adam(parameters, 0.05), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.mse_loss(forward(X), TARGET)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def trained_oracle():
    weights = {name: x.clone().requires_grad_() for name, x in WEIGHTS.items()}
    return train(lambda x: mlp_oracle(x, weights), weights.values()), weights


def filled(name, number, dtype=5, shape=(), **attrs):
    return op("fill_constant", {}, {"Out": name}, shape=list(shape), value=float(number), dtype=dtype, **attrs)


@both_formats
def test_fine_tuning_follows_plain_pytorch(tmp_path, make):
    model = ol.paddle.load(make(tmp_path / "m"))
    frozen, copies = model.frozen(), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    losses, weights = trained_oracle()
    assert train(lambda x: model(x)[0], model.parameters()) == pytest.approx(losses)
    assert_close(dict(model.named_parameters()), weights)
    for untouched in (frozen, *copies):
        assert_close(untouched(X), [mlp_oracle(X)])
    assert model.double()(X.double())[0].dtype == torch.float64


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("module", "Model Layer _LastCall"),
        ("translation", "Translation"),
        ("description", "Description Variable Op Block"),
        ("program", "Outline"),
    ],
)
def test_the_classes_that_a_pickled_model_names_are_found(module, names):
    for name in names.split():
        assert pickle.loads(f"coarlock.paddle.{module}\n{name}\n.".encode()).__name__ == name


@pytest.mark.ranks(2)
def test_a_sharded_model_trains_as_one_process_does(tmp_path):
    model, mesh = ol.paddle.load(build.legacy_mlp(tmp_path / f"rank{ol.rank()}")), ol.init_mesh(tp=2)
    ol.shard_layer(model, mesh, {"up.w_0": [ol.Shard(1)], "up.b_0": [ol.Shard(0)], "down.*": [ol.Shard(0)]})
    with ol.record() as log:
        got = train(lambda x: model(x)[0], model.parameters())
    losses, weights = trained_oracle()
    assert got == pytest.approx(losses, rel=1e-5)
    assert not log.fallbacks
    assert model.get_parameter("up.w_0").to_local().shape == (4, 3)
    assert_close({name: x.full_tensor() for name, x in model.named_parameters()}, weights)


def test_the_program_is_a_static_program(tmp_path):
    model = ol.paddle.load(build.legacy_mlp(tmp_path / "m"))
    assert [step.name for step in model.program.ops] == ["mm", "add", "tanh", "mm"]
    assert "state %up.w_0: float32[4, 6]" in str(model.program)
    model(X)
    model.program.verify()
    model.program.save(tmp_path / "saved")
    assert_close(ol.Program.load(tmp_path / "saved")(X), [mlp_oracle(X)])
    static = ol.to_static(model)
    assert train(lambda x: static(x)[0], model.parameters()) == pytest.approx(trained_oracle()[0])


def test_inputs_are_checked(tmp_path):
    model = ol.paddle.load(build.legacy_mlp(tmp_path / "m"), fetch=["y", "hidden"])
    assert (model.feed_names, model.fetch_names) == (["x"], ["y", "hidden"])
    for given in (X.numpy().astype(np.float64), X.tolist()):
        assert_close(model(given)[0], mlp_oracle(X))
    for args, kwargs in [((), {}), ((X, X), {}), ((X,), {"x": X}), ((), {"z": X})]:
        with pytest.raises(FeedError, match="takes the inputs x"):
            model(*args, **kwargs)
    for wrong in (X.t(), X[0], X.long()):
        with pytest.raises(FeedError, match=r"takes x: float32\[\?, 4\]"):
            model(wrong)
    with pytest.raises(ol.OarlockError, match="no variable z"):
        ol.paddle.load(tmp_path, fetch="z")
    with pytest.raises(ol.UnsupportedError, match="no backward pass"):
        model.step(X)


def test_computed_shapes_export_as_dynamic_sizes(tmp_path):
    ops = [
        op("shape", {"Input": "x"}, {"Out": "sizes"}),
        op("slice", {"Input": "sizes"}, {"Out": "rows"}, axes=[0], starts=[0], ends=[1], decrease_axis=[0]),
        unary("scale", "rows", "twice", scale=2.0),
        filled("rest", -1, dtype=2, shape=[1]),
        op("reshape2", {"X": "x", "ShapeTensor": ["twice", "rest"]}, {"Out": "y", "XShape": "unused"}, shape=[-1, -1]),
    ]
    model = ol.paddle.load(save(tmp_path / "m", ops, {"x": [(-1, 4)]}, ["y", "twice"]))
    exported = torch.export.export(model, (X,), dynamic_shapes=(({0: torch.export.Dim("rows", min=2)},),)).module()
    for run in (model, exported):
        assert_close(run(X[:3]), [X[:3].reshape(6, 2), torch.tensor(6, dtype=torch.int32)])


def legacy_control(prefix):
    ops = [
        unary("assign", "x", "v"),
        filled("limit", 10),
        binary("less_than", "v", "limit", "go"),
        op("while", {"Condition": "go"}, {"Out": ["v", "go"]}, sub_block=1),
        binary("less_than", "x", "limit", "yes"),
        unary("logical_not", "yes", "no"),
        op("conditional_block", {"Cond": "yes"}, {"Out": "a"}, sub_block=2, is_scalar_condition=True),
        op("conditional_block", {"Cond": "no"}, {"Out": "b"}, sub_block=3, is_scalar_condition=True),
        unary("cast", "yes", "which", out_dtype=2),
        op("select_input", {"X": ["b", "a"], "Mask": "which"}, {"Out": "y"}),
    ]
    body = [
        unary("scale", "v", "next", scale=2.0),
        unary("assign", "next", "v"),
        binary("less_than", "v", "limit", "go"),
    ]
    blocks = [body, [unary("square", "v", "a")], [unary("scale", "v", "b", scale=-1.0)]]
    return save(prefix, ops, {"x": [()]}, ["y"], blocks=blocks)


def pir_control(prefix):
    def number(result, amount):
        return pir_op("full", [], [result], shape=[], value=amount, dtype="float32")

    body = [number(4, 2.0), pir_op("scale", [-1, 4], [5]), pir_op("less_than", [5, 2], [6]), pir_op("2.yield", [6, 5])]
    then = [pir_op("square", [7], [8]), pir_op("2.yield", [8])]
    otherwise = [number(9, -1.0), pir_op("scale", [7, 9], [10]), pir_op("2.yield", [10])]
    ops = [
        *(pir_op("data", [], [value(1)], name="x"), number(2, 10.0), pir_op("less_than", [1, 2], [3])),
        pir_op("while", [3, 1], [7], blocks=[([-1], body)]),
        pir_op("if", [3], [11], blocks=[([], then), ([], otherwise)]),
        pir_op("fetch", [11], [12], col=0),
    ]
    return build.save_pir(prefix, ops)


@pytest.mark.parametrize("make", [legacy_control, pir_control])
def test_loops_and_branches_follow_the_data(tmp_path, make):
    """Double x until it reaches 10; then square it, or negate it if it was 10 or more from the start."""
    model = ol.paddle.load(make(tmp_path / "m"))
    exported = torch.export.export(model, (torch.tensor(7.0),)).module()
    for start, want, slope in [(3.0, 144.0, 96.0), (7.0, 196.0, 56.0), (11.0, -11.0, -1.0)]:
        x = torch.tensor(start, requires_grad=True)
        (y,) = model(x)
        assert (y.item(), torch.autograd.grad(y, x)[0].item(), exported(x.detach())[0].item()) == (want, slope, want)
    assert {"while", "square"} <= {step.name for step in model.program.ops}
    assert "\n    " in str(model.program)
    with pytest.raises(ol.OarlockError, match="only an outline, since its control flow"):
        model.program.save(tmp_path / "saved")


def test_sequences_with_offsets(tmp_path):
    kinds = {
        "SUM": lambda rows: rows.sum(0),
        "AVERAGE": lambda rows: rows.mean(0),
        "SQRT": lambda rows: rows.sum(0) / len(rows) ** 0.5,
        "MAX": lambda rows: rows.amax(0),
        "FIRST": lambda rows: rows[0],
        "LAST": lambda rows: rows[-1],
    }
    ops = [unary("tanh", "x", "h"), *(unary("sequence_pool", "h", k, pooltype=k, pad_value=7.0) for k in kinds)]
    model = ol.paddle.load(save(tmp_path / "m", ops, {"x": [(-1, 4), torch.float32, 1]}, list(kinds)))
    lengths, offsets = [0, 2, 0, 3, 0], [0, 0, 2, 2, 5, 5]
    want = [
        torch.stack([pool(rows) if len(rows) else torch.full((4,), 7.0) for rows in X.tanh().split(lengths)])
        for pool in kinds.values()
    ]
    nested = torch.nested.nested_tensor(list(X.split(lengths)), layout=torch.jagged)
    for given in ((X, offsets), (X.numpy(), [offsets]), nested):
        assert_close(model(given), want)
    assert_close(model.program((X, torch.tensor(offsets))), want)
    with pytest.raises(RuntimeError, match="offsets must rise"):
        model.program((X, torch.tensor(offsets).flip(0)))
    for wrong in (X, (X, [0, 2]), (X, [1, 5]), (X, [0, 4, 2, 5]), (X, [])):
        with pytest.raises(FeedError, match="offsets"):
            model(wrong)


def convolutional(prefix):
    statistics = {"bn.mean": seeded(2, 8), "bn.var": seeded(3, 8).exp()}
    weights = {"conv.w": seeded(1, 8, 8, 3, 3) / 8, "bn.w": seeded(4, 8), "bn.b": seeded(5, 8), **statistics}
    geometry = {"strides": [1, 1], "paddings": [1, 1], "padding_algorithm": "EXPLICIT", "data_format": "NCHW"}
    norm = {"X": "c", "Mean": "bn.mean", "Variance": "bn.var", "Scale": "bn.w", "Bias": "bn.b"}
    ops = [
        op("conv2d", {"Input": "x", "Filter": "conv.w"}, {"Output": "c"}, dilations=[1, 1], **geometry),
        op("batch_norm", norm, {"Y": "n", "MeanOut": "bn.mean"}, is_test=True, momentum=0.75, data_layout="NCHW"),
        binary("elementwise_add", "n", "x", "s"),
        unary("relu", "s", "r"),
        unary("pool2d", "r", "y", ksize=[3, 3], pooling_type="max", **geometry),
        unary("dropout", "y", "dropped", is_test=True, dropout_prob=0.5, dropout_implementation="upscale_in_train"),
    ]
    return save(prefix, ops, {"x": [(-1, 8, -1, -1)]}, ["y", "dropped"], weights), weights


def test_modes_and_freezing(tmp_path):
    prefix, weights = convolutional(tmp_path / "m")
    model, (mean, variance) = ol.paddle.load(prefix), (weights["bn.mean"], weights["bn.var"])

    def oracle(x, *statistics):
        hidden = F.conv2d(x, weights["conv.w"], padding=1)
        normal = F.batch_norm(hidden, *statistics, weights["bn.w"], weights["bn.b"], training=statistics[0] is None)
        return hidden, F.max_pool2d((normal + x).relu(), 3, 1, 1)

    frozen = model.frozen()
    assert not model.training and sorted(dict(model.named_buffers())) == ["bn.mean", "bn.var"]
    assert [step.name for step in frozen._steps] == ["conv2d", "pool2d", "dropout"]
    for size in range(3, 9):
        x = seeded(size, 2, 8, size, 5)
        for run in (model, frozen):
            assert_close(run(x), [oracle(x, mean, variance)[1]] * 2, rtol=1e-4, atol=1e-5)
    (y, dropped), (hidden, want) = model.train()(x), oracle(x, None, None)
    assert_close(y, want)
    assert ((dropped == 0) | (dropped == 2 * y)).all() and 0.3 < (dropped != 0).sum() / (y != 0).sum() < 0.7
    assert_close(model.variables["bn.var"], 0.75 * variance + 0.25 * hidden.var([0, 2, 3], correction=0))


@pytest.mark.ranks(2)
def test_batch_statistics_cover_a_split_batch(tmp_path):
    prefix, mesh, x = convolutional(tmp_path / f"rank{ol.rank()}")[0], ol.init_mesh(dp=2), seeded(0, 3, 8, 4, 4)
    plain, model = (ol.paddle.load(prefix).train() for _ in range(2))
    got = ol.shard_layer(model, mesh)(ol.shard_tensor(x, mesh, [ol.Shard(0)]))[0]
    assert_close(got.full_tensor(), plain(x)[0], rtol=1e-4, atol=1e-5)
    assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))


def test_channels_last_group_norm_can_be_trained(tmp_path):
    x, scale = seeded(0, 5, 9, 8, 4), seeded(1, 4).requires_grad_()
    ops = [op("group_norm", {"X": "x", "Scale": "w"}, {"Y": "y"}, groups=2, data_layout="NHWC")]
    model = ol.paddle.load(save(tmp_path / "m", ops, {"x": [x.shape]}, ["y"], {"w": scale.detach()}))
    model(x)[0].sin().mean().backward()
    F.group_norm(x.movedim(-1, 1).contiguous(), 2, scale).sin().mean().backward()
    assert_close(model.w.grad, scale.grad)


def test_state_that_the_program_writes_is_kept(tmp_path):
    ops = [unary("assign", "count", "before"), unary("increment", "count", "count", step=2.0)]
    model = ol.paddle.load(save(tmp_path / "m", ops, fetches=["before"], weights={"count": torch.zeros(1)}))
    assert [x.item() for (x,) in [model(), model(), model()]] == [0, 2, 4]
    with pytest.raises(ol.UnsupportedError, match="changes count"):
        model.frozen()


@pytest.mark.parametrize("window", [0, 1, 2])
def test_auc_counts_the_pairs_of_its_window(tmp_path, window):
    counts = torch.zeros((window + 1) * 9 + 1 if window else (1, 9), dtype=torch.int64)
    inputs = {"Predict": "x", "Label": "label", "StatPos": "pos", "StatNeg": "neg"}
    ops = [
        op("auc", inputs, {"AUC": "y", "StatPosOut": "pos", "StatNegOut": "neg"}, num_thresholds=8, slide_steps=window)
    ]
    feeds = {"x": [(-1, 2)], "label": [(-1, 1), torch.int64]}
    model = ol.paddle.load(save(tmp_path / "m", ops, feeds, ["y"], {"pos": counts, "neg": counts}))
    scores, labels = seeded(0, 4, 30, 2).sigmoid(), seeded(1, 4, 30, 1).round().clamp(-1, 1).long()
    for step in range(4):
        seen = slice(max(step + 1 - window, 0) if window else 0, step + 1)
        bins, kinds = (scores[seen, :, 1] * 8).floor().double(), labels[seen, :, 0]
        pairs = bins[kinds == 1][:, None] - bins[kinds == 0]
        assert_close(model(scores[step], labels[step]), [(pairs.sign().mean() + 1) / 2])
    for wrong in (-1e-3, 1.001, torch.nan):
        with pytest.raises(ol.OarlockError, match="takes probabilities"):
            model(torch.full((1, 2), wrong), labels[0, :1])


def test_a_file_from_before_0d_tensors(tmp_path):
    ops = [unary("reduce_sum", "x", "total", reduce_all=True), unary("concat", ["total", "total"], "y")]
    prefix = save(tmp_path / "m", ops, {"x": [(-1, 4)]}, ["y"], variables=[var("total", (1,))], version=2002000)
    assert_close(ol.paddle.load(prefix)(X), [X.sum().repeat(2)])


def training_program(folder, *after_backward):
    stored = [var("w", (4, 3), persistable=True), var("rate", (1,), persistable=True)]
    ops = [
        binary("matmul_v2", "x", "w", "y"),
        unary("square", "y", "squares"),
        unary("reduce_mean", "squares", "loss", reduce_all=True, op_role=256),
        filled("loss@GRAD", 1, op_role=257),
        op("matmul_v2_grad", {"Out@GRAD": "y@GRAD"}, {"Y@GRAD": "w@GRAD"}, op_role=1),
        *after_backward,
        op("sgd", {"Param": "w", "Grad": "w@GRAD", "LearningRate": "rate"}, {"ParamOut": "w"}, op_role=2),
    ]
    folder.mkdir(exist_ok=True)
    save(folder / "startup", [filled("w", 0.5, shape=[4, 3]), filled("rate", 0.25, shape=[1])], variables=stored)
    return save(folder / "main", ops, variables=[var("x", (-1, 4), data=True), var("loss"), *stored])


def descend(steps):
    weight, losses = torch.full((4, 3), 0.5, requires_grad=True), []
    for _ in range(steps):
        losses.append((X[:4] @ weight).square().mean())
        weight = weight - 0.25 * torch.autograd.grad(losses[-1], weight)[0]
    return losses, weight


def test_a_training_program_runs_its_own_optimizer(tmp_path):
    training_program(tmp_path)
    model, (losses, weight) = ol.paddle.load(tmp_path), descend(3)
    assert_close([model.step(X[:4])[0] for _ in losses], losses)
    assert_close(model.variables["w"], weight)
    with pytest.raises(ol.OarlockError, match="no value for rate"):
        ol.paddle.load(tmp_path, state={"w": weight})
    with pytest.raises(ol.UnsupportedError, match="clip in the backward pass"):
        ol.paddle.load(training_program(tmp_path, unary("clip", "y@GRAD", "y@GRAD", min=0.0, max=1.0, op_role=1)))


@pytest.mark.ranks(2)
def test_a_data_parallel_training_program(tmp_path):
    halve = unary("scale", "loss@GRAD", "loss@GRAD", scale=0.5, op_role=1)
    add_up = unary("c_allreduce_sum", "w@GRAD", "w@GRAD", ring_id=0, op_role=1)
    model = ol.paddle.load(training_program(tmp_path / str(ol.rank()), halve, add_up))
    for _ in range(2):
        model.step(X[:4].chunk(2)[ol.rank()])
    assert_close(model.variables["w"], descend(2)[1])


@pytest.mark.ranks(3)
def test_a_root_counts_within_its_ring(tmp_path):
    ops = [
        unary("c_allreduce_max", "x", "largest", ring_id=0),
        op("all_reduce", {"x": "x"}, {"out": "least"}, ring_id=0, reduce_type=2),
        unary("c_reducescatter", "x", "piece", ring_id=0, nranks=3),
        unary("alltoall", "x", "swapped", ring_id=0),
        op("barrier", {"X": "x"}, {"Out": "x"}, ring_id=0),
    ]
    fetches, rank, xs = ["largest", "least", "piece", "swapped"], ol.rank(), seeded(0, 3, 3)
    want = [xs.amax(0), xs.amin(0), xs.sum(0)[rank, None], xs[:, rank]]
    if rank != 1:
        ops.append(unary("c_broadcast", "x", "x", ring_id=5, root=0))
        sent = op("send_v2", {"X": "largest"}, ring_id=5, peer=0), unary("assign", "largest", "got")
        ops += [op("recv_v2", {}, {"Out": "got"}, ring_id=5, peer=1, out_shape=[3], dtype=5)] if rank else sent
        fetches, want = [*fetches, "x", "got"], [*want, xs[2], xs.amax(0)]
    model = ol.paddle.load(save(tmp_path / f"rank{rank}", ops, {"x": [(3,)]}, fetches), rings={5: [2, 0]})
    assert_close(model(xs[rank]), want)
