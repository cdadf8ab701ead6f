"""Have Dynamo trace a tensor subclass as if it were a plain tensor, and hand its graphs to us before any backend.

Dynamo builds its variable and its guards from `tensor._stand_in`, a plain tensor with no data, and passes the tensor
itself to the graph. Whatever would tell the two apart breaks the graph, and so runs eagerly.
"""

import importlib
from collections.abc import Callable, Collection
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.utils.checkpoint
from torch import Tensor, fx

from oarlock._torch.patches.replacing import replace
from oarlock._util.imports import after_import

Backend = Callable[..., Any]
Decorated = TypeVar("Decorated", bound=Callable[..., Any])
_MARK = "oarlock_stand_in"
_NOT_SHOWN = """grad _grad grad_fn grad_dtype is_leaf retain_grad retains_grad register_hook requires_grad_ data _base
register_post_accumulate_grad_hook _version __class__ __dict__ data_ptr untyped_storage numpy as_subclass"""
"""Dynamo would answer these from the stand-in, or act on it."""
_ROOT = f"{Path(__file__).parents[2].as_posix()}/"
_left_out: set[type] = set()
_calling: set[CodeType] = set()
_skipped_whole: set[CodeType] = set()
"""Frames that are being skipped, and whose callees must be too."""


def left_out_of_graphs(kind: Decorated) -> Decorated:
    """For a class of hooks. In code that Dynamo traces, a call of one does nothing, and so breaks no graph."""
    _left_out.add(cast(type, kind))
    return kind


def outside_graphs(hook: Callable[..., None]) -> Callable[..., None]:
    """For a hook on all modules. Traced code makes a module whenever it slices a list of layers."""
    return lambda *args: None if torch.compiler.is_dynamo_compiling() else hook(*args)


def calls_compiled(function: Decorated) -> Decorated:
    """For a function of ours that calls the user's model, which Dynamo is to go on compiling."""
    _calling.add(function.__code__)
    return function


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def keep_out_of(untraced: tuple[str, ...], inlined: tuple[str, ...]) -> None:
    """Code under these paths of oarlock runs eagerly, with all that it calls. `inlined` is traced with its caller."""

    def is_under(filename: str | None, paths: tuple[str, ...]) -> bool:
        return filename is not None and filename.startswith(_ROOT) and filename[len(_ROOT) :].startswith(paths)

    def checking(check_file: Callable[..., Any]) -> Callable[..., Any]:
        def check(filename: str | None, is_inlined_call: bool = False) -> Any:
            if is_under(filename, untraced) and not (is_inlined_call and is_under(filename, inlined)):
                return _module("trace_rules").SkipResult(True, "oarlock's own code runs eagerly")
            return check_file(filename, is_inlined_call)

        return check

    def converting(convert: Callable[..., Any]) -> Callable[..., Any]:
        def __call__(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
            code = frame.f_code
            if not is_under(code.co_filename, untraced) or is_under(code.co_filename, inlined) or code in _calling:
                return convert(self, frame, *args, **kwargs)
            return _all_eager(always=True)

        return __call__

    def install(_: Any) -> None:
        replace(_module("trace_rules"), "check_file", checking)
        replace(_module("convert_frame").CatchErrorsWrapper, "__call__", converting)

    after_import("torch._dynamo", install)


def trace_as_plain(
    kind: type, reason_to_skip: Callable[[Any], str | None], lower: Callable[[fx.GraphModule, Backend], Any]
) -> None:
    """`reason_to_skip(tensor)` says why a frame that meets this tensor must run eagerly, if it must."""

    def install(_: Any) -> None:
        builder, variable = _module("variables.builder").VariableBuilder, _module("variables.tensor").TensorVariable
        replace(builder, "_wrap", lambda original: _wrapping(original, kind, reason_to_skip))
        getter = "var_getattr" if "var_getattr" in vars(variable) else "tp_getattro_impl"  # renamed in 2.14
        replace(variable, getter, lambda original: _getting(original, {*dir(kind)} - {*dir(Tensor)}))
        replace(_module("output_graph").OutputGraph, "call_user_compiler", lambda original: _lowering(original, lower))
        replace(_module("convert_frame").CatchErrorsWrapper, "__call__", lambda original: _skipping(original, kind))

    after_import("torch._dynamo", install)


def _module(name: str) -> Any:
    return importlib.import_module(f"torch._dynamo.{name}")


def _break_graph(cause: str) -> NoReturn:
    hints = ["Move it out of the compiled function, or leave out fullgraph=True."]
    raise _module("exc").unimplemented(gb_type="DistTensor", context="", explanation=cause, hints=hints)


def _skip_frame(cause: str) -> NoReturn:
    raise _module("exc").SkipFrame(f"oarlock: {cause}")


def _all_eager(always: bool) -> Any:
    """Dynamo's answer for a frame that is to run as it is, with all that it calls."""
    types = _module("types")
    return types.ConvertFrameReturn(types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP), always)


def _skipping(convert: Any, kind: type) -> Callable[..., Any]:
    """Dynamo reads an optimizer's gradients and state past the stand-ins, so one with such parameters steps eagerly."""

    def __call__(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
            owner = frame.f_locals.get("self")
            groups = vars(owner).get("param_groups", ()) if issubclass(type(owner), torch.optim.Optimizer) else ()
            if any(type(parameter) is kind for group in groups for parameter in group["params"]):
                return _all_eager(always=False)
        result = convert(self, frame, *args, **kwargs)
        if frame.f_code not in _skipped_whole:
            return result
        _skipped_whole.discard(frame.f_code)
        return _all_eager(always=True)

    return __call__


def _wrapping(original: Any, kind: type, reason_to_skip: Callable[[Any], str | None]) -> Callable[..., Any]:
    guards, config = _module("guards"), _module("config")

    def wrap(builder: Any, value: Any) -> Any:
        output, source = builder.tx.output, builder.source
        met = vars(output).setdefault(_MARK, set())
        if value is kind or type(value) is kind:
            met.add("class" if value is kind else "instance")
            if len(met) == 2:
                _break_graph(f"This code may ask whether a tensor is a {kind.__name__}, which a graph does not know.")
        if type(value) in _left_out:
            guards.install_guard(source.make_guard(guards.GuardBuilder.TYPE_MATCH))
            return _module("variables").UserFunctionVariable(_nothing)
        if type(value) is float and "instance" in met and not config.assume_static_by_default:
            # `dynamic=True` would make an input of every norm's epsilon, and a call that takes one runs eagerly.
            with config.patch(specialize_float=True):
                return original(builder, value)
        if type(value) is not kind:
            return original(builder, value)
        if output.export:
            _break_graph(f"torch.export cannot trace a {kind.__name__}. Use ol.to_static, and save its program.")
        if reason := reason_to_skip(value):
            _skipped_whole.add(output.root_tx.f_code)
            _skip_frame(reason)
        guards.install_guard(source.make_guard(guards.GuardBuilder.TYPE_MATCH))
        stand_in = cast(Any, value)._stand_in
        variable = type(builder)(builder.tx, _module("source").AttrSource(source, "_stand_in"))(stand_in)
        meta = variable.as_proxy().node.meta
        if "grapharg" not in meta:
            _skip_frame("the graph would hold a sharded tensor as a constant")
        variable.source = meta["grapharg"].source = source
        meta["grapharg"]._example = value  # for `assume_constant_result`, which computes on it
        meta[_MARK], meta["example_value"].item_memo = True, None
        return variable

    return wrap


def _follows_stand_in(node: fx.Node) -> bool:
    """Inside a higher-order operator's body, any input may be one."""
    pending, seen = [node], {node}
    while pending:
        if (node := pending.pop()).meta.get(_MARK) or (node.op == "placeholder" and "grapharg" not in node.meta):
            return True
        pending += (fresh := set(node.all_input_nodes) - seen)
        seen |= fresh
    return False


def _getting(original: Any, own: Collection[str]) -> Callable[..., Any]:
    names = {*own, *_NOT_SHOWN.split()}

    def get(variable: Any, tx: Any, name: str) -> Any:
        if name in names and "instance" in vars(tx.output).get(_MARK, ()) and _follows_stand_in(variable.proxy.node):
            _break_graph(f"A sharded tensor's {name} is known only when the code runs.")
        return original(variable, tx, name)

    return get


def _passes_dispatch_by(node: fx.Node) -> bool:
    if node.op == "call_module" or isinstance(node.target, torch._ops.HigherOrderOperator):
        return True
    return "functorch" in str(getattr(node.target, "__module__", "")) and _follows_stand_in(node)


def _checkpointed(body: Callable[..., Any], *args: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(body, *args, use_reentrant=False)


def _lowering(original: Any, lower: Callable[[fx.GraphModule, Backend], Any]) -> Callable[..., Any]:
    def lowered(module: fx.GraphModule, backend: Backend) -> Any:
        operators = importlib.import_module("torch._higher_order_ops.wrap")
        for node in module.graph.nodes:
            if node.target is operators.tag_activation_checkpoint:
                body = lowered(getattr(module, node.args[0].target), backend)
                node.target, node.args, node.kwargs = _checkpointed, (body, *node.args[1:]), {}
            elif _passes_dispatch_by(node):
                _skip_frame("an autograd Function, torch.cond or a torch.func transform runs eagerly")
        return lower(module, backend)

    def call_user_compiler(output: Any, module: fx.GraphModule, example_inputs: list[Tensor]) -> Any:
        if any(node.meta.get(_MARK) for node in module.graph.nodes):
            return lowered(module, output.compiler_fn)
        return original(output, module, example_inputs)

    return call_user_compiler
