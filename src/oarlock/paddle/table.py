"""The translation table: Paddle's operator names, each with the torch function that does its work.

    @op("reshape2 reshape(X, ShapeTensor|Shape|shape) -> Out", pir="reshape")
    def reshape(x: Tensor, shape: Ints) -> Tensor: ...

The function's positional parameters are PIR's operands, and its keyword parameters PIR's attributes. The string gives
the legacy names, then a source for each positional parameter, `name=source` for a keyword that is spelled differently,
and the outputs in the order returned. It defaults to `(X) -> Out`, and `pir` to the same names. A source is an input or
an attribute, and `A|B` takes the first that is present. `lod(X)` is the sequence offsets of input or output X, and
`var(Name)` the variable that an attribute names. Annotations convert and check values: see `kind_of`.

A parameter `run` gets the `Run`, and `version` that of the Paddle which wrote the file. Functions never change their
arguments, other than those listed in `updates`.
"""

import inspect
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from oarlock.paddle.interpreter.values import Kind, kind_of

Function = TypeVar("Function", bound=Callable[..., Any])
_SPECIFICATION = re.compile(r"([\w ]+?)(?:\((.*?)\))?(?: -> ?(.*))?")


@dataclass(frozen=True)
class Parameter:
    name: str
    sources: tuple[str, ...]
    kind: Kind
    required: bool
    nullable: bool


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    parameters: tuple[Parameter, ...]
    outputs: tuple[str, ...]
    takes_run: bool
    ignores: frozenset[str]
    updates: frozenset[str]


LEGACY: dict[str, Rule] = {}
PIR: dict[str, Rule] = {}
FOLDS: dict[Callable[..., Any], Callable[..., Any]] = {}

# Attributes that choose a kernel, or serve Paddle's own tools, and never change a result.
HINTS = frozenset(
    """
    op_role op_role_var op_namescope op_device op_callstack struct_name origin_id chunk_id stop_gradient persistable
    trainable place place_type force_cpu use_cudnn use_mkldnn use_onednn exhaustive_search workspace_size_MB use_addto
    is_test use_calc_stream with_quant_attr out_threshold skip_eager_deletion_vars sym_shape_str
    @ENABLE_CACHE_RUNTIME_CONTEXT@ @ALL_KERNELS_MUST_COMPUTE_RUNTIME_SHAPE@
    """.split()  # noqa: SIM905
)
# Attributes of fused and quantised kernels, which many operators carry, at the values that switch them off.
NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        """
        use_quantizer force_fp32_output fuse_relu fuse_with_relu fuse_brelu fuse_residual_connection fuse_alpha
        fuse_beta fuse_relu_before_depthwise_conv padding_weights multi_precision
        """.split(),  # noqa: SIM905
        (False,),
    ),
    **dict.fromkeys(
        "Scale_in Scale_in_eltwise Scale_out Scale_weights Scale_x Scale_y scale_out scale_x scale_y".split(),  # noqa: SIM905
        (1.0, [1.0]),
    ),
    **{f"fused_{kind}_{slot}": ([],) for kind in ("reshape", "transpose") for slot in ("X", "Y", "Out")},
    "mkldnn_data_type": ("float32",),
    "onednn_data_type": ("float32", ""),
    "x_data_format": ("",),
    "y_data_format": ("",),
    "fuse_activation": ("",),
    "fuse_brelu_threshold": (6.0,),
    "data_format": ("AnyLayout",),
}


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _parameter(declared: inspect.Parameter, sources: str) -> Parameter:
    required, nullable = declared.default is declared.empty, type(None) in typing.get_args(declared.annotation)
    return Parameter(declared.name, tuple(sources.split("|")), kind_of(declared.annotation), required, nullable)


def op(
    legacy: str | None, pir: str | None = "", *, ignores: str = "", updates: str = "", results: int | None = None
) -> Callable[[Function], Function]:
    """Add a function to the table. `ignores` lists inputs and attributes that cannot change its results.

    `results` counts them for an operator that has no legacy outputs to count.
    """
    match = _SPECIFICATION.fullmatch(legacy or "none")
    assert match, legacy
    names = match[1].split() if legacy else []
    sources = _items("X" if match[2] is None else match[2])
    outputs = _items("Out" if match[3] is None else match[3])
    renamed = dict(source.split("=") for source in sources if "=" in source)

    def add(function: Function) -> Function:
        signature = inspect.signature(function).parameters
        plain = [parameter for name, parameter in signature.items() if name != "run"]
        positional = [parameter.name for parameter in plain if parameter.kind is not parameter.KEYWORD_ONLY]
        spelled = dict(zip(positional, (source for source in sources if "=" not in source), strict=False)) | renamed
        numbered = {name: f"{index}|{name.rstrip('_')}" for index, name in enumerate(positional)}

        def rule(spellings: Mapping[str, str], slots: list[str]) -> Rule:
            parameters = tuple(_parameter(p, spellings.get(p.name, p.name)) for p in plain)
            skipped, updated = frozenset(ignores.split()), frozenset(updates.split())
            return Rule(function, parameters, tuple(slots), "run" in signature, skipped, updated)

        count = len(outputs) if results is None else results
        for table, keys, entry in [
            (LEGACY, names, rule(spelled, outputs)),
            (PIR, [] if pir is None else pir.split() or names, rule(numbered, [str(index) for index in range(count)])),
        ]:
            assert not table.keys() & keys, f"{keys} are translated twice"
            table.update(dict.fromkeys(keys, entry))
        return function

    return add


def folds(function: Callable[..., Any]) -> Callable[[Function], Function]:
    """Add a constant folder for `function`, tried first if all its tensors are `Known`. It returns None to decline."""

    def add(folder: Function) -> Function:
        FOLDS[function] = folder
        return folder

    return add


def find(name: str, pir: bool) -> Rule | None:
    # The reader has already given an in-place operator's result the name of its operand.
    return (PIR.get(name) or PIR.get(name.removesuffix("_"))) if pir else LEGACY.get(name)
