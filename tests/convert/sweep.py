"""Expressions that use every public tensor method and every tensor rule, and a program that prints their values."""

import itertools
import re

import torch

from oarlock.convert.rules.loading import load_table

# x and y are real matrices, s a square one, n an integer one, b a boolean one, v a vector and i some indices.
ARGUMENTS = [
    "", "0", "1", "-1", "2", "0.5", "y", "n", "v", "s", "0, 1", "1, 0", "3, 2", "(3, 2)", "1, True", "dim=1",
    "dim=0, keepdim=True", "(0, 1)", "0, i", "1, n % 2", "b, 2.0", "b", "b, y", "y, y", "y, 0.5", "0, 0, 1",
    "torch.float64", "'cpu'", "i", "min=1",
]  # fmt: skip
FUNCTION_ARGUMENTS = [
    "3", "2, 3", "(2, 3)", "[]", "1, 4, 2", "0.5, 2", "(2,), 3", "(2,), 0.1, dtype=torch.float64", "(2,), True",
    "[0.1, 2]", "[0.1], dtype=torch.float64", "[[1], [2]]", "[True]", "2, dtype=torch.int32", "size=(2,)", "x", "n",
    "x, y", "x, n", "n, 2", "n, 0.5", "x, 1", "x, dim=0", "x, v", "v, v", "x, s", "[x, y]", "[x, n], dim=1",
    "b, x, 0.0", "x.numpy()", "[x.sum(), v[0]]", "x, y, alpha=2", "n, 2, rounding_mode='floor'",
    "x, y, rounding_mode='trunc'", "2, requires_grad=True", "2, device='cpu'",
]  # fmt: skip
OPERANDS = ["x", "n", "b", "x.double()", "n.int()", "v[0].double()", "2", "-2", "0.5"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "==", "<", ">="]
RANDOM = ("rand", "normal", "uniform", "bernoulli", "cauchy", "exponential", "geometric", "empty", "seed")
# Addresses, and what works on other hardware.
UNCOMPARABLE = ("data_ptr", "cuda", "pin_memory", "no_grad", "device")
# Names too common to mark, a deprecated form, sizes of zero, numbers taken for devices, and undefined values.
LEFT_OUT = re.compile(
    r"x\.(H|index|layout|name|real|volatile)\b|.\.(add|sub|subtract)_?\([\w.]+, [^=]+$|.\.(topk|repeat)\((\(?0|.*0\))"
    r"|.\.to\([-\d]|n\.index\(|v\[0\]\.(std|var|nonzero)|\(b\) \*\* \(n"
)
# Paddle has no kernel for these types, and raises an error.
MAY_FAIL = re.compile(r"b\.\w+\(\)|torch\.(sqrt|sin|cos|tanh|relu|sigmoid)\(n\)")
PRINTED = [
    "x", "n", "b", "v[0]", "n.sum()", "x.double()", "n.int()", "x * 1e9", "x * 1e-6", "x / 0 * b", "x.floor()", "x[:0]",
    "x.shape", "torch.arange(50.0)", "torch.arange(2000)", "torch.arange(24).view(2, 3, 4)", "torch.ones(40, 40) / 3",
    "torch.zeros(3)", "torch.tensor([])", "torch.tensor([1.0, 5000.0])", "x.requires_grad_()", "[v, v]",
    "x.dtype", "[n.dtype]", "v[: i[:1]]", "x[:, i[0] :]", "torch.zeros(size=(i[:1],))",
    "x.new_zeros(i[:1])", "range(i[:1])", "int(v[:1])", "float(x[:1, :1])",
    *(f"torch.ones({size}, dtype=torch.float64, requires_grad=True)" for size in range(6, 20)),
]  # fmt: skip

PROGRAM = """
import json, operator, sys
import torch

TYPES = dict(b=torch.bool, u8=torch.uint8, i8=torch.int8, i16=torch.int16, i32=torch.int32, i64=torch.int64,
             f16=torch.float16, bf16=torch.bfloat16, f32=torch.float32, f64=torch.float64)

def plain(value):
    if isinstance(value, torch.Tensor):
        kind = [name for name, dtype in TYPES.items() if dtype == value.dtype]
        return {"type": kind, "shape": list(value.shape), "values": value.detach().double().numpy().tolist()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, (bool, int, float, str, type(None))):
        return value
    return value.tolist() if hasattr(value, "tolist") else "an object"

def case(number, function):
    x, y = torch.tensor([[0.5, -1.5, 2.5], [4.0, 0.25, -3.0]]), torch.tensor([[2.0, 1.0, -0.5], [3.0, 0.75, 1.5]])
    s, v = torch.tensor([[2.0, 1.0, 0.0], [1.0, 3.0, 0.5], [0.0, 0.5, 4.0]]), torch.tensor([1.5, -2.0, 1.0])
    n, i = torch.tensor([[3, -7, 2], [1, 5, 4]]), torch.tensor([1, 0])
    try:
        found = plain([function(x, y, s, n, x > 0.3, v, i), x, n])
    except Exception as error:
        found = {"error": repr(error)[:200]}
    print(json.dumps([number, found]), flush=True)
"""
IN_PLACE = {"+": "iadd", "-": "isub", "*": "imul", "/": "itruediv", "//": "ifloordiv", "%": "imod", "**": "ipow"}


def expressions():
    return [text for text in _candidates() if not LEFT_OUT.match(text)]


def _candidates():
    yield from (form.format(text) for text in PRINTED for form in ("str({})", "format({})"))

    def compared(name):
        return name[0] != "_" and not any(word in name for word in RANDOM + UNCOMPARABLE)

    for name in filter(compared, dir(torch.Tensor)):
        if callable(getattr(torch.Tensor, name)):
            yield from (f"{owner}.{name}({given})" for owner in "xn" for given in ARGUMENTS)
            yield from (f"{owner}.{name}({given})" for owner in ("s", "v", "b", "v[0]") for given in ("", "v"))
        else:
            yield f"x.{name}"
    for name, rule in load_table("paddle").rules.items():
        if rule.to and name.count(".") == 1 and compared(name) and name != "torch.Tensor":
            yield from (f"{name}({given})" for given in FUNCTION_ARGUMENTS)
    for left, sign, right in itertools.product(OPERANDS, OPERATORS, OPERANDS):
        yield f"({left}) {sign} ({right})"
        if left in "xn" and sign in IN_PLACE:
            yield f"operator.{IN_PLACE[sign]}({left}, {right})"


def program(numbered):
    return PROGRAM + "".join(f"case({n}, lambda x, y, s, n, b, v, i: {text})\n" for n, text in numbered.items())
