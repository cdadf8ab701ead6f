"""Finding a model's files, and refusing bad ones by name."""

import json
import random
import struct

import pytest
import torch

import oarlock as ol
from oarlock.paddle import PaddleFileError
from tests.paddle import build
from tests.paddle.build import binary, op, pir_op, seeded, unary, value

both_formats = pytest.mark.parametrize(("make", "suffix"), [(build.legacy_mlp, ".pdmodel"), (build.pir_mlp, ".json")])
X = seeded(0, 5, 4)


def refused(path, file, cause):
    with pytest.raises(PaddleFileError, match=cause) as caught:
        ol.paddle.load(path)
    assert str(file) in str(caught.value)


@both_formats
def test_the_path_may_be_the_prefix_either_file_or_the_folder(tmp_path, make, suffix):
    prefix = make(tmp_path / "my model.v1.2")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / f"._my model.v1.2{suffix}").write_bytes(b"\0\5\26\7")
    for path in (prefix, str(prefix), f"{prefix}{suffix}", f"{prefix}.pdiparams", tmp_path, f"{tmp_path}/"):
        torch.testing.assert_close(ol.paddle.load(path)(X), [build.mlp_oracle(X)])


def test_a_folder_with_a_file_for_each_weight(tmp_path):
    build.as_folder(build.legacy_mlp(tmp_path / "m"), build.WEIGHTS)
    for path in (tmp_path, tmp_path / "__model__"):
        torch.testing.assert_close(ol.paddle.load(path)(X), [build.mlp_oracle(X)])
    file = tmp_path / "up.b_0"
    whole = file.read_bytes()
    for data, cause in [(whole[:-1], "truncated"), (whole * 2, "bytes are left"), (build.record(X), "another program")]:
        file.write_bytes(data)
        refused(tmp_path, file, cause)
    file.unlink()
    refused(tmp_path, tmp_path, "none named up.b_0")


@pytest.mark.parametrize(("program", "weights"), [("__model__", "__params__"), ("model", "params")])
def test_a_folder_of_paddle_1_with_one_file_of_weights(tmp_path, program, weights):
    prefix = build.legacy_mlp(tmp_path / "m")
    prefix.with_suffix(".pdmodel").rename(tmp_path / program)
    refused(tmp_path, tmp_path / "__params__", "is missing")
    prefix.with_suffix(".pdiparams").rename(tmp_path / weights)
    for path in (tmp_path, tmp_path / program, tmp_path / weights):
        torch.testing.assert_close(ol.paddle.load(path)(X), [build.mlp_oracle(X)])


def test_a_weights_name_cannot_lead_out_of_its_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name in ("../secret", str(tmp_path / "secret")):
        weights = {"x": X, name: X}
        build.save(folder / "m", [binary("elementwise_add", "x", name, "y")], fetches=["y"], weights=weights)
        build.as_folder(folder / "m", {"x": X})
        (tmp_path / "secret").write_bytes(build.record(X))
        refused(folder, folder, "none named")


def test_paths_that_name_no_single_model(tmp_path):
    refused(tmp_path, tmp_path, "holds no Paddle program")
    refused(tmp_path / "absent", tmp_path / "absent", "There is no file")
    refused(tmp_path / "weights.pdparams", "weights.pdparams", "paddle.jit.save")
    build.legacy_mlp(tmp_path / "a")
    build.pir_mlp(tmp_path / "b")
    refused(tmp_path, tmp_path, "several programs: a.pdmodel, b.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_an_editor_saves_it(tmp_path, encoding):
    file = build.pir_mlp(tmp_path / "m").with_suffix(".json")
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding, newline="\r\n")
    torch.testing.assert_close(ol.paddle.load(tmp_path)(X), [build.mlp_oracle(X)])


@both_formats
def test_every_truncation_is_refused(tmp_path, make, suffix):
    prefix = make(tmp_path / "m")
    for file in (prefix.with_suffix(suffix), prefix.with_suffix(".pdiparams")):
        whole = file.read_bytes()
        for length in range(0, len(whole), {".json": 11, ".pdmodel": 1}.get(file.suffix, 2)):
            file.write_bytes(whole[:length])
            if whole[length:] == build.field(4, build.field(1, 2006002)):  # all but the optional version is there
                torch.testing.assert_close(ol.paddle.load(prefix)(X), [build.mlp_oracle(X)])
            else:
                refused(prefix, file, "truncated" if length else "empty")
        file.write_bytes(whole)


@both_formats
@pytest.mark.parametrize(
    "foreign",
    [b"PK\3\4 an archive", b"\x80\4\x95pickle", b"plain text\n", b"[1, 2]", b'{"a": 1}', b"\x08\x07\x12\x03onx"],
)
def test_a_foreign_file_is_refused(tmp_path, make, suffix, foreign):
    for file in (tmp_path / f"m{suffix}", tmp_path / "m.pdiparams"):
        make(tmp_path / "m")
        file.write_bytes(foreign)
        refused(tmp_path / "m", file, "not a Paddle|not JSON")


@both_formats
def test_random_damage_gives_our_error_or_a_model(tmp_path, make, suffix):
    prefix, chance, refusals = make(tmp_path / "m"), random.Random(0), 0
    for file in (prefix.with_suffix(suffix), prefix.with_suffix(".pdiparams")):
        whole = file.read_bytes()
        for _ in range(200):
            damaged = bytearray(whole)
            damaged[chance.randrange(len(whole))] = chance.choice([*b'01-"[{', chance.randrange(256)])
            file.write_bytes(damaged)
            try:
                ol.paddle.load(prefix)
            except (PaddleFileError, ol.UnsupportedError) as error:
                assert str(prefix) in str(error)
                refusals += 1
        file.write_bytes(whole)
    assert refusals > 130


@both_formats
def test_a_missing_or_mismatched_parameter_file(tmp_path, make, suffix):
    prefix, file = make(tmp_path / "m"), tmp_path / "m.pdiparams"
    for change, cause in [
        ({"up.b_0": torch.zeros(7)}, r"holds up.b_0: float32\[7\] where the program has up.b_0: float32\[6\]"),
        ({"up.b_0": torch.zeros(6, dtype=torch.int32)}, r"holds up.b_0: int32\[6\]"),
        ({"z": torch.zeros(1)}, "bytes are left after all 3 tensors"),
    ]:
        build.save_weights(prefix, build.WEIGHTS | change)
        refused(prefix, file, cause)
    file.unlink()
    refused(prefix, file, "is missing")


def test_newer_formats_are_refused(tmp_path):
    refused(build.save(tmp_path / "a", [], version=4000000), "a.pdmodel", "version 4.0.0, newer")
    refused(build.save_pir(tmp_path / "b", [], version=5), "b.json", "PIR version 5, newer")
    file = build.legacy_mlp(tmp_path / "c").with_suffix(".pdiparams")
    file.write_bytes(b"\1" + file.read_bytes()[1:])
    refused(tmp_path / "c", file, "has version 1")


def test_sizes_past_the_end_are_refused_before_allocation(tmp_path):
    shape = (2**25, 2**25)
    prefix = build.save(tmp_path / "m", [], fetches=["w"], variables=[build.var("w", shape, persistable=True)])
    desc, file = build.tensor_desc(torch.float32, shape), tmp_path / "m.pdiparams"
    for data, cause in [
        (struct.pack("<IQIi", 0, 0, 0, len(desc)) + desc, f"needs {2**52} more bytes"),
        (struct.pack("<IQIi", 0, 0, 0, 2**31 - 1), f"needs {2**31 - 1} more bytes"),
        (struct.pack("<IQQ", 0, 1, 2**60), f"needs {2**60} more bytes"),
        (struct.pack("<IQ", 0, 2**60), "header of w is damaged"),
    ]:
        file.write_bytes(data)
        refused(prefix, file, cause)
    (tmp_path / "m.pdmodel").write_bytes(b"\x0a" + build.varint(2**30))
    refused(prefix, "m.pdmodel", "truncated")


def test_deep_and_circular_nesting_is_refused(tmp_path):
    def enter(block):
        return [op("conditional_block", {"Cond": "c"}, sub_block=block, is_scalar_condition=True)]

    feeds = {"c": [(), torch.bool]}
    deep = build.save(tmp_path / "a", enter(1), feeds, ["c"], blocks=[*map(enter, range(2, 40)), []])
    refused(deep, "a.pdmodel", "more than 32 deep")
    refused(build.save(tmp_path / "b", enter(1), feeds, ["c"], blocks=[enter(1)]), "b.pdmodel", "block 1 twice")
    doubling = [pir_op("0.combine", [number, number], [number + 1]) for number in range(1, 60)]
    refused(build.save_pir(tmp_path / "d", [pir_op("data", [], [1], name="x"), *doubling]), "d.json", "damaged")
    (tmp_path / "c.json").write_text('{"x": "]]]", "y": ' + "[" * 100_000)
    refused(tmp_path / "c", "c.json", "nests 100001 deep")


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    ops = [
        unary("frobnicate", "x", "a"),
        unary("frobnicate", "a", "b"),
        op("while", {"Condition": "b"}, sub_block=1),
        unary("pool2d", "b", "c", ksize=[2, 2], strides=[1, 1], paddings=[0, 0], pooling_type="median"),
        binary("elementwise_add", "c", "c", "d", fuse_activation="relu", brand_new=3),
        op("relu", {"X": "d", "Extra": "x"}, {"Out": "e"}),
        op("layer_norm", {"X": "e"}, {"Y": "f", "Mean": "mean"}, epsilon="small"),
        unary("sequence_pool", "f", "g"),
        unary("c_allreduce_sum", "g", "h", ring_id=3),
    ]
    prefix = build.save(tmp_path / "m", ops, {"x": [(2,)]}, ["h", "mean"], blocks=[[unary("inner", "b", "b")]])
    with pytest.raises(ol.UnsupportedError) as caught:
        ol.paddle.load(prefix)
    assert [line.strip() for line in str(caught.value).splitlines()] == [
        f"{prefix}.pdmodel uses what oarlock cannot translate:",
        "c_allreduce_sum: ring_id=3, unless its ranks are given, as in rings={3: [0, 1]}",
        "elementwise_add: brand_new=3",
        "elementwise_add: fuse_activation='relu'",
        "layer_norm: epsilon='small'",
        "layer_norm: use of its output Mean",
        "pool2d: pooling_type='median'",
        "relu: the input Extra",
        "sequence_pool: input X without LoD",
        "the operator frobnicate (2 times)",
        "the operator inner",
    ]


def test_a_value_that_nothing_defines_is_refused(tmp_path):
    refused(build.save(tmp_path / "a", [unary("relu", "ghost", "y")], fetches=["y"]), "a.pdmodel", "reads ghost")
    refused(build.save_pir(tmp_path / "b", [pir_op("relu", [7], [value(8)])]), "b.json", "reads value 7")


def test_names_from_a_file_stay_text(tmp_path):
    marker = tmp_path / "ran"
    code = f"x\"]');__import__('pathlib').Path('{marker}').touch()#\n"
    names = [code, "forward", "class", "training.w", "_modules", "program", "feed_names"]
    names += ["a", "a.b", "a_", "..", "." * 5000]
    weights = {name: torch.full((2,), 2.0**index) for index, name in enumerate(names)}
    ops = [unary("sum", ["in put", *names], f"{code}2")]
    model = ol.paddle.load(build.save(tmp_path / "m", ops, {"in put": [(2,)]}, [f"{code}2"], weights))
    want = [torch.full((2,), 2.0 ** len(names))]
    torch.testing.assert_close(model(**{"in put": torch.ones(2)}), want)
    torch.testing.assert_close(model.variables, weights)
    assert len(list(model.parameters())) == len(names)
    assert all(key.replace(".", "_").isidentifier() for key in model.state_dict())
    torch.testing.assert_close(torch.export.export(model, (torch.ones(2),)).module()(torch.ones(2)), want)
    assert not marker.exists()
