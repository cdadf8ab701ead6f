"""Write small Paddle files, byte by byte, with none of the package's own code."""

import json
import struct

import torch

CODES = {torch.bool: 0, torch.int32: 2, torch.int64: 3, torch.float32: 5}


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, list):
        return b"".join(field(number, item) for item in value)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def tensor_desc(dtype, shape):
    return field(1, CODES[dtype]) + field(2, list(shape))


def var(name, shape=(), dtype=torch.float32, lod=0, persistable=False, data=False):
    kind = field(1, 7) + field(3, field(1, tensor_desc(dtype, shape)) + field(2, lod))
    return field(1, name) + field(2, kind) + field(3, persistable) + field(4, data)


def table_var(name, shape):
    """The weight of a sparse_embedding."""
    return field(1, name) + field(2, field(1, 8) + field(2, tensor_desc(torch.float32, shape))) + field(3, True)


def op(kind, inputs=None, outputs=None, **attrs):
    """A slot takes a name or a list of names. `sub_block` is a block's number."""

    def slots(named):
        return [field(1, slot) + field(2, names) for slot, names in (named or {}).items()]

    def attribute(name, value):
        code, number = {bool: (6, 10), int: (0, 3), float: (1, 4), str: (2, 5), list: (3, 6)}[type(value)]
        code, number = (8, 12) if name == "sub_block" else (code, number)
        return field(1, name) + field(2, code) + field(number, value)

    written = [attribute(*item) for item in attrs.items()]
    return field(1, slots(inputs)) + field(2, slots(outputs)) + field(3, kind) + field(4, written)


def unary(kind, x, out, **attrs):
    return op(kind, {"X": x}, {"Out": out}, **attrs)


def binary(kind, x, y, out, **attrs):
    return op(kind, {"X": x, "Y": y}, {"Out": out}, **attrs)


def record(tensor):
    desc = tensor_desc(tensor.dtype, tensor.shape)
    return struct.pack("<IQIi", 0, 0, 0, len(desc)) + desc + tensor.numpy().tobytes()


def save_weights(prefix, weights):
    if weights:
        prefix.with_name(f"{prefix.name}.pdiparams").write_bytes(b"".join(record(weights[n]) for n in sorted(weights)))


def save(prefix, ops, feeds=(), fetches=(), weights=None, variables=(), blocks=(), version=2006002):
    """A legacy program. `feeds` maps names to the arguments of `var`; `blocks` lists the operators of blocks 1, 2..."""
    feeds, weights = dict(feeds), weights or {}
    declared = [var(name, *kind) for name, kind in feeds.items()]
    declared += [var(name, x.shape, x.dtype, persistable=True) for name, x in weights.items()]
    ops = [*reversed([unary("feed", "feed", name, col=col) for col, name in enumerate(feeds)]), *ops]
    ops += [unary("fetch", name, "fetch", col=col) for col, name in enumerate(fetches)]
    messages = [field(1, 0) + field(2, -1) + field(3, [*declared, *variables]) + field(4, ops)]
    messages += [field(1, number) + field(2, 0) + field(4, inner) for number, inner in enumerate(blocks, 1)]
    prefix.with_name(f"{prefix.name}.pdmodel").write_bytes(field(1, messages) + field(4, field(1, version)))
    save_weights(prefix, weights)
    return prefix


def as_folder(prefix, weights):
    """Turn what `save` wrote into `__model__` and a file for each weight."""
    prefix.with_name(f"{prefix.name}.pdmodel").rename(prefix.with_name("__model__"))
    prefix.with_name(f"{prefix.name}.pdiparams").unlink()
    for name, tensor in weights.items():
        prefix.with_name(name).write_bytes(record(tensor))
    return prefix.parent


def value(number, shape=(), element="f32"):
    return {"%": number, "TT": {"#": "0.t_dtensor", "D": [{"#": f"0.t_{element}"}, list(shape), "NCHW", [], 0]}}


def pir_op(kind, inputs=(), outputs=(), blocks=(), **attrs):
    """Outputs are numbers or `value`s. A block is (argument numbers, operators)."""
    regions = [{"blocks": [{"args": [{"#": number} for number in args], "ops": ops}]} for args, ops in blocks]
    return {
        "#": kind if "." in kind else f"1.{kind}",
        "A": [{"N": name, "AT": {"#": "0.a_any", "D": setting}} for name, setting in attrs.items()],
        "I": [{"%": number} for number in inputs],
        "O": [value(output) if isinstance(output, int) else output for output in outputs],
        **({"regions": regions} if regions else {}),
    }


def save_pir(prefix, ops, weights=None, version=4):
    """Weights get the numbers 101, 102 and so on."""
    parameters = [
        {"#": "p", "A": [0, 1, 1, name], "O": value(number, x.shape), "OA": [1, 0, 1]}
        for number, (name, x) in enumerate((weights or {}).items(), 101)
    ]
    program = {"regions": [{"blocks": [{"args": [], "ops": [*parameters, *ops]}]}]}
    document = {"base_code": {"magic": "pir", "version": version}, "program": program}
    prefix.with_name(f"{prefix.name}.json").write_text(json.dumps(document))
    save_weights(prefix, weights)
    return prefix


def seeded(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


WEIGHTS = {"up.w_0": seeded(1, 4, 6), "up.b_0": seeded(2, 6), "down.w_0": seeded(3, 6, 3)}


def mlp_oracle(x, weights=WEIGHTS):
    return (x @ weights["up.w_0"] + weights["up.b_0"]).tanh() @ weights["down.w_0"]


def legacy_mlp(prefix):
    ops = [
        binary("matmul_v2", "x", "up.w_0", "h", trans_x=False, use_mkldnn=False),
        binary("elementwise_add", "h", "up.b_0", "biased", axis=-1),
        unary("tanh", "biased", "hidden"),
        binary("matmul_v2", "hidden", "down.w_0", "y"),
    ]
    return save(prefix, ops, {"x": [(-1, 4)]}, ["y"], WEIGHTS, [var("hidden", (-1, 6)), var("y", (-1, 3))])


def pir_mlp(prefix):
    ops = [
        pir_op("data", [], [value(1, (-1, 4))], name="x"),
        pir_op("matmul", [1, 101], [2], transpose_x=False),
        pir_op("add", [2, 102], [3]),
        pir_op("tanh_", [3], [4]),
        pir_op("matmul", [3, 103], [value(5, (-1, 3))]),
        pir_op("fetch", [5], [6], col=0),
    ]
    return save_pir(prefix, ops, WEIGHTS)
