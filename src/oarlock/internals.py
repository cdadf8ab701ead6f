"""Every private name of torch that the tensor packages rely on, so that a new torch release means reading one file."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.autograd.function
import torch.utils._foreach_utils
import torch.utils._python_dispatch
import torch.utils._pytree
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.optim.optimizer import _foreach_supported_types

_C: Any = torch._C

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
TensorBase = _C.TensorBase
make_subclass: Callable[..., Any] = Tensor._make_subclass
no_dispatch = _C.DisableTorchFunctionSubclass
no_function_modes = _C.DisableTorchFunction
shares_storage: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
swap_contents: Callable[[Tensor, Tensor], None] = _C._swap_tensor_impl
is_transformed: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
parse_to: Callable[..., tuple] = _C._nn._parse_to
backward_id: Callable[[], int] = _C._current_graph_task_id
"""Which backward pass this thread is running, or -1."""
safe_softmax = torch._safe_softmax
"""Gives zeros, not NaN, for a row that is masked throughout."""
foreach_norm = torch._foreach_norm
tree_map = torch.utils._pytree.tree_map
tree_leaves = torch.utils._pytree.tree_leaves
dispatch_modes: Callable[[], list[Any]] = torch.utils._python_dispatch._get_current_dispatch_mode_stack


def is_withheld(tensor: Tensor) -> bool:
    """Whether a trace is under way, and has yet to give this tensor its value."""
    return any(hasattr(mode, "withholds") and mode.withholds(tensor) for mode in dispatch_modes())


def schemas(func: Any) -> list[Any]:
    if isinstance(func, OpOverloadPacket):
        return [getattr(func, overload)._schema for overload in func.overloads()]
    return [func._schema] if isinstance(func, OpOverload) else []


def qualified_name(op: Any) -> str:
    """Such as "aten::add", for an operator or any overload of it."""
    return op._qualified_op_name if isinstance(op, OpOverloadPacket) else op._schema.name


def operator_of(func: Any) -> Any:
    """What reaches `__torch_function__` when `func` is called, which differs for a `torch.library.custom_op`."""
    return getattr(func, "_opoverload", func)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def gradient_hooks(leaf: Tensor) -> list[Any]:
    if not (leaf._backward_hooks or leaf._post_accumulate_grad_hooks):
        return []
    return [*(leaf._backward_hooks or {}).values(), *(leaf._post_accumulate_grad_hooks or {}).values()]


def hand_over_hooks(old: Any, new: Any) -> None:
    """The tables themselves move, so that the hooks' handles still remove them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(old, name):
            setattr(old, name, type(hooks)())
            setattr(new, name, hooks)


allows_saving_hooks: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled


def saving_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The functions that pack and unpack saved tensors, if any are active."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def is_checkpointing() -> bool:
    """Whether `torch.utils.checkpoint` gets what is saved, in either of its passes."""
    return (hooks := saving_hooks()) is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def is_recorded() -> bool:
    """Whether `to_static` is tracing."""
    return bool(is_traced()) and any(hasattr(mode, "withholds") for mode in dispatch_modes())


def without_step_hooks(optimizer_class: Any) -> Callable[..., Any]:
    step = optimizer_class.step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """An optimizer's `step` that runs its hooks, and that schedulers need not wrap, since it calls `note_step`."""
    hooked: Any = torch.optim.Optimizer.profile_hook_step(step)
    hooked.hooked = hooked._wrapped_by_lr_sched = True
    return hooked


def is_schedulers_step(step: Any) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def note_step(optimizer: Any) -> None:
    """Tell schedulers that the optimizer has stepped."""
    optimizer._opt_called = True


def accumulates(node: Any) -> bool:
    """Whether the running backward pass adds to `.grad` at this leaf's node: `autograd.grad` does not."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:
        return False


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hollow(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor with metadata and no data, for shells to be made from.

    Two calls pass both dispatch layers. `to_dlpack` fails because the data pointer throws, and `plain.data = shell`
    because the dispatch keys are those of another backend.
    """
    with torch.inference_mode(False), unobserved():
        tensor = torch.empty((), dtype=dtype, device=device).expand(shape).data
        _C._set_throw_on_mutable_data_ptr(tensor)
        return make_subclass(Tensor, tensor, device_for_backend_keys=torch.device("meta"))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide bookkeeping from whatever is tracing or counting the user's operations."""
    with no_function_modes(), torch.utils._python_dispatch._disable_current_modes():
        yield


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Undo, inside `__torch_dispatch__`, what the dispatcher switched off on its way down."""
    with (
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, torch.is_inference_mode_enabled()),
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False),
        _C._EnableTorchFunction(),
    ):
        yield


def allow_foreach(cls: type[Tensor]) -> None:
    """Let optimizers and gradient clipping choose their list operations for this tensor subclass."""
    _foreach_supported_types.append(cls)
    torch.utils._foreach_utils._foreach_supported_types.append(cls)


def native_apply(function: type) -> Callable[..., Any]:
    """An autograd Function's `apply`, without the Python layers above it."""
    return _C._FunctionBase.__dict__["apply"].__get__(None, function)


def intercept_apply(apply: Callable[..., Any]) -> None:
    """Send every autograd Function's calls to `apply(cls, *args)`, aliases that are bound already included."""
    setattr(torch.autograd.function._SingleLevelFunction, "apply", classmethod(apply))  # noqa: B010


def has_setup_context(function: Any) -> bool:
    return torch.autograd.function._is_setup_context_defined(function.setup_context)


def node_class(function: Any) -> Any:
    """The class of the graph nodes that an autograd Function makes."""
    return function._backward_cls


def tracks_tangents() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def mark_parameter(tensor: Any) -> None:
    """How `nn.Parameter` makes an instance of a tensor subclass count as one."""
    tensor._is_param = True


def hooks_of(leaf: Tensor) -> tuple[list[Any], list[Any]]:
    """A plain leaf's gradient hooks, and those that run after accumulation."""
    if type(leaf).__torch_function__ is not torch.nn.Parameter.__torch_function__:
        return [], []
    return [*(leaf._backward_hooks or {}).values()], [*(leaf._post_accumulate_grad_hooks or {}).values()]


def run_early(node: Any, rank: int) -> None:
    """Have backward run this node as soon as it is ready, as it does a leaf's. A higher `rank` goes first."""
    node._set_sequence_nr(2**63 + rank)


is_traced: Callable[[], int] = _C._len_torch_dispatch_stack
flatten: Callable[[list[Tensor]], Tensor] = _C._nn.flatten_dense_tensors
unflatten: Callable[[Tensor, list[Tensor]], list[Tensor]] = _C._nn.unflatten_dense_tensors


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing the compiler until the function is called."""
    return torch._disable_dynamo(function)


def hide_from_compiler(function: Any) -> None:
    """When compiled code falls back on calling `function`, let it and all that it calls run as they are, at no cost."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


lazy_flags: Callable[[Tensor], dict[str, bool]] = _C._get_tensor_metadata
"""Whichever of `is_conj()` and `is_neg()` hold. Those two give up the interpreter's lock, and this does not."""
on_unwrap: Callable[[Any, Callable[[Any], None]], None] = _C.Future._set_unwrap_func
"""Have a future pass its value to a function, which may raise, whenever the value is asked for."""
ASYNC_RPC_MARK = "_wrapped_async_rpc_function"
"""The attribute that `torch.distributed.rpc.functions.async_execution` sets on a function."""
FUNCTION_PREFIX = "_VariableFunctionsClass."
"""How the `__qualname__` of a function such as `torch.add` starts."""


def priority(node: Any) -> int:
    """Of the nodes that are ready, backward runs the one with the highest."""
    return node._sequence_nr()


def set_priority(node: Any, value: int) -> None:
    node._set_sequence_nr(value)


def leaf_of(node: Any) -> Tensor | None:
    """The leaf whose gradient this node accumulates, if it is such a node."""
    return node.variable if node.name() == "torch::autograd::AccumulateGrad" else None


def active_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def root_mesh(device_mesh: Any) -> Any:
    """The DeviceMesh that this one was sliced from, or itself."""
    return device_mesh._get_root_mesh()


def strided_shard() -> Any:
    """The class of the placement that `fully_shard` gives a parameter that is split already."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard


@contextlib.contextmanager
def without_gradient_hooks(leaves: list[Any]) -> Iterator[None]:
    tables = [(leaf, hooks) for leaf in leaves if (hooks := leaf._backward_hooks)]
    for leaf, hooks in tables:
        leaf._backward_hooks = type(hooks)()
    try:
        yield
    finally:
        for leaf, hooks in tables:
            leaf._backward_hooks = hooks


def masked_partial() -> Any:
    """The class of the placement that DTensor gives rows looked up in a split vocabulary."""
    from torch.distributed.tensor.placement_types import _MaskPartial

    return _MaskPartial


def shard_order(dtensor: Any) -> tuple[int, ...]:
    """The mesh dimensions that split a DTensor, outer before inner. Empty if its placements say it."""
    return tuple(axis for entry in dtensor._spec.shard_order or () for axis in entry.mesh_dims)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class handles operators itself, so that its own storage need not hold its values."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own parameters and buffers, by name. Unlike `setattr`, writing here runs no hook."""
    return module._parameters, module._buffers


def children_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def is_persistent(module: torch.nn.Module, name: str) -> bool:
    """Whether `state_dict` holds this parameter or buffer."""
    return name not in module._non_persistent_buffers_set


def is_module_state(state: Any) -> bool:
    """Whether a module's `state_dict()` made this dict."""
    return isinstance(state, dict) and hasattr(state, "_metadata")


def take_dtensor_fields(tensor: Any, other: Any) -> None:
    tensor._local_tensor, tensor._spec = other._local_tensor, other._spec


def current_device_mesh() -> Any:
    """That of the innermost `with device_mesh:` block."""
    return torch.distributed.device_mesh._mesh_resources.get_current_mesh()


def has_fully_sharded() -> bool:
    """Whether this process has ever called `fully_shard`, which keeps the classes that it derives."""
    module = sys.modules.get("torch.distributed.fsdp._fully_shard._fully_shard")
    return module is not None and bool(module.cls_to_fsdp_cls)


def is_sharded_tensor(value: Any) -> bool:
    """Whether it is of the kind that the older `FullyShardedDataParallel` puts in a sharded state."""
    module = sys.modules.get("torch.distributed._shard.sharded_tensor.api")
    return module is not None and isinstance(value, module.ShardedTensor)


def group_of_sharded(tensor: Any) -> Any:
    return tensor._process_group


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def fake_mode() -> Any:
    """Tensors made inside it have no data. They work outside it too, and mix with real ones."""
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def storage_id(tensor: Tensor) -> int:
    """Unlike a data pointer, it tells fake tensors' storages apart."""
    return tensor.untyped_storage()._cdata


def saved_by(node: Any) -> list[Tensor]:
    """What a node of the graph keeps for backward. Nothing is unpacked, so nothing is computed again."""
    fields = [getattr(node, name) for name in dir(type(node)) if name.startswith("_raw_saved_")]
    saved = [item for field in fields for item in (field if isinstance(field, list | tuple) else [field])]
    # A checkpointed call keeps nothing of its own, but its hook's frame holds the inputs of the whole region.
    hooks = {item.unpack_hook for item in saved if item is not None}
    cells = [cell.cell_contents for hook in hooks for cell in getattr(hook, "__closure__", None) or ()]
    saved += [item for frame in cells for item in getattr(frame, "saved_args", ())]
    return [item.data for item in saved if isinstance(item, _C._autograd.SavedTensor) and isinstance(item.data, Tensor)]


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def drop_forward_hooks(module: torch.nn.Module, unwanted: Callable[[Any], bool]) -> None:
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if unwanted(hook)]:
            del table[key]


next_priority: Callable[[], int] = _C._autograd._get_sequence_nr
"""The `priority` of the next node that this thread makes."""
running_node: Callable[[], Any] = _C._current_autograd_node
