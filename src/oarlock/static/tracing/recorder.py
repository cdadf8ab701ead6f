"""A dispatch mode that records a function's ATen calls in a graph, without running them.

Each call returns an uninitialised tensor. Unlike a FakeTensor it is real in every way, with memory that holds no value
yet. So autograd, optimizers and DistTensor work as they always do, no weight changes, and no rank waits for another.
"""

import linecache
import math
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from oarlock import _torch
from oarlock.comm.pairing import signature
from oarlock.static.errors import TraceError
from oarlock.static.ir import tables
from oarlock.static.ir.graph import TensorType, add_call, aten, traits, type_of, written
from oarlock.static.ir.shapes import infer
from oarlock.static.tracing.dist_calls import DistCalls
from oarlock.static.tracing.rng import RngTracker
from oarlock.tensor import DistTensor

_POISONED_BYTES = 1 << 14
BRANCH_FIX = (
    "A static program is one fixed list of steps, so control flow and shapes cannot depend on data. Use torch.where or"
    " a mask, or move this line out of the static function."
)


class Recorder(_torch.dispatch.DispatchMode):
    def __init__(self, on_state: Callable[[Tensor], str]) -> None:
        """`on_state` is called with each outside tensor that the function uses, and returns its label."""
        super().__init__()
        self.graph = fx.Graph()
        self.inputs: dict[fx.Node, Any] = {}
        self.rng = RngTracker(self)
        self.substitute: Callable[[float], Any] | None = None
        """While set, gives the node that a float argument stands for, or the float."""
        self.error: TraceError | None = None
        """Kept, since the function might catch it and take another path."""
        self.uses_offsets, self.batches_pushes = False, True
        self.backward_pass: object | None = None
        """Stands for the function's outermost call of backward, while that runs."""
        self.calls = DistCalls()
        self._on_state = on_state
        self._outer_batch = tables.accumulating()
        self._batch: object | None = None
        self._nodes: dict[int, tuple[weakref.ref, fx.Node]] = {}
        self._owners: dict[fx.Node, fx.Node] = {}
        self._made: dict[int, tuple[weakref.ref, fx.Node]] = {}
        self._outside: dict[int, list[fx.Node]] = {}
        self._constants: set[fx.Node] = set()
        self._written: set[fx.Node] = set()

    def refuse(self, problem: str, fix: str) -> NoReturn:
        site = signature.site()
        file, _, line = site.rpartition(":")
        source = linecache.getline(file, int(line)).strip() if line.isdigit() else ""
        error = TraceError(f"{site}: {problem}." + (f"\n    {source}\n" if source else " ") + fix)
        self.error = self.error or error
        raise error from None

    def note_call(self, ranks: tuple[int, ...], fingerprint: int, plains: list[Tensor]) -> None:
        """Told of each call on DistTensors, since their fingerprints must stay as they are until the program runs."""
        with _torch.dispatch.unobserved():
            self.calls.add(ranks, fingerprint, [self.node_of(plain) for plain in plains if not plain.is_meta])

    def add_input(self, value: Any, label: str) -> fx.Node:
        with self.graph.inserting_after(next(reversed(self.inputs))) if self.inputs else self.graph.inserting_before():
            node = self.graph.placeholder(f"input{len(self.inputs)}")
        node.meta.update(label=label, val=type_of(value), memory=len(self.inputs))
        self.inputs[node], self._owners[node] = value, node
        if isinstance(value, Tensor):
            self._require_plain(value)
            sharing = self._outside.setdefault(_torch.tensors.memory_id(value), [])
            sharing.append(node)
            node.meta["memory"], self._owners[node] = sharing[0].meta["memory"], sharing[0]
            self._bind(value, node)
        return node

    def add_constant(self, value: Tensor) -> fx.Node:
        self._constants.add(node := self.add_input(value.clone(), "constant"))
        return node

    def add(self, target: Any, args: Any, kind: Any, kwargs: Any = None) -> fx.Node:
        """Append a step whose operands are nodes already."""
        node = add_call(self.graph, target, args, kwargs or {}, kind, signature.site())
        self._owners[node] = node
        if not traits(target).effects and self._constants.issuperset(node.all_input_nodes):
            self._constants.add(node)
        return node

    def node_of(self, tensor: Tensor) -> fx.Node:
        if (entry := self._nodes.get(id(tensor))) and entry[0]() is tensor:
            return entry[1]
        self._require_plain(tensor)
        kind, memory = TensorType.of(tensor), _torch.tensors.memory_id(tensor)
        # A few calls, such as `nn.Parameter(x)`, make another tensor on the same memory without dispatching.
        if owner := self._maker(memory):
            node = owner
            if kind != owner.meta["val"] or tensor.storage_offset():
                if kind.dtype != owner.meta["val"].dtype:
                    self.refuse("this reads a tensor's raw storage", "Use tensor.view(dtype).")
                node = self.add(
                    aten.as_strided.default, (owner, kind.shape, kind.strides, tensor.storage_offset()), kind
                )
                self._owners[node] = owner
            return self._bind(tensor, node)
        if not (label := self._on_state(tensor)):
            for node in self._outside.get(memory, ()):
                if (kind, tensor.storage_offset()) == (node.meta["val"], self.inputs[node].storage_offset()):
                    return self._bind(tensor, node)
        return self.add_input(tensor, label or "tensor")

    def _maker(self, memory: int) -> fx.Node | None:
        entry = self._made.get(memory)
        return entry[1] if entry and entry[0]() is not None else None

    def _bind(self, tensor: Tensor, node: fx.Node) -> fx.Node:
        self._nodes[id(tensor)] = weakref.ref(tensor), node
        return node

    def _require_plain(self, tensor: Tensor) -> None:
        exotic = tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized
        if exotic or _torch.tensors.is_wrapper(tensor):
            self.refuse("this uses a sparse, nested, quantized or wrapper tensor", "Use dense tensors or DistTensors.")

    def withholds(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory does not hold the value that the function believes it to."""
        memory = _torch.tensors.memory_id(tensor)
        return bool(self._maker(memory) or self._written.intersection(self._outside.get(memory, ())))

    def value_of(self, tensor: Tensor) -> Tensor | None:
        """The value, if it follows from constants alone."""
        with _torch.dispatch.unobserved():
            needed, pending = set(), [last := self.node_of(tensor)]
            while pending:
                if (node := pending.pop()) not in self._constants or self._owners[node] in self._written:
                    return None
                needed.add(node)
                pending += set(node.all_input_nodes) - needed
            values = dict(self.inputs)
            for node in sorted(needed - set(values)):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            return values[last]

    def required_value(self, tensor: Tensor) -> Tensor:
        if (value := self.value_of(tensor)) is None:
            self.refuse("this needs a tensor's value, which depends on data", BRANCH_FIX)
        return value

    def escaped(self) -> list[tuple[torch.UntypedStorage, fx.Node]]:
        """The storage of each traced tensor that something still holds, with the step that makes its value."""
        return [(storage, node) for ref, node in self._made.values() if (storage := ref()) is not None]

    def live_tensors(self) -> Iterator[Tensor]:
        for ref, node in list(self._nodes.values()):
            if (tensor := ref()) is not None and node.op != "placeholder":
                yield tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if DistTensor in types:
            return NotImplemented
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            self.refuse("torch.distributed's calls cannot be traced", "Use ol.all_reduce, ol.broadcast and the like.")
        if _torch.dispatch.is_composite(func):  # in inference mode, autograd has not taken it apart
            with self:
                return _torch.dispatch.decompose(func, args, kwargs)
        with _torch.dispatch.no_function_modes():
            if func is aten.lift_fresh.default and not self.withholds(args[0]):
                return self.call(aten.clone.default, self.inputs[self.add_constant(args[0])])
            if func is not aten.detach.default and torch.is_grad_enabled():
                self._refuse_history(args)
            return self.call(func, *args, **kwargs)

    def _refuse_history(self, args: tuple) -> None:
        for x in _torch.tree.leaves(args):
            if isinstance(x, Tensor) and x.grad_fn is not None and self.inputs.get(self.node_of(x)) is x:
                self.refuse(
                    "this uses a tensor that was computed outside the static function and carries a gradient graph",
                    "Pass it as an argument, or detach() it.",
                )

    def call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record an operator's call on tensors. The mode must be off."""
        if torch.Tag.inplace_view in func.tags:
            return self._change_view(func, args, kwargs)
        about = traits(func)
        operands = self._operands(args), {name: self._operands(value) for name, value in kwargs.items()}
        if about.is_view:
            return self._view(func, operands, func(*args, **kwargs))
        try:
            kind = self._infer(func, *operands)
        except _torch.compiler.NEEDS_VALUES:
            if func is aten._local_scalar_dense.default:
                return func(self.required_value(args[0]))
            self.refuse(f"the result or the shape of {about.name} depends on data", BRANCH_FIX)
        if type(kind) in (bool, int):
            return kind
        targets = written(func, args, kwargs)
        returned = [r.alias_info is not None for r in _torch.dispatch.schema(func).returns]
        if any(returned) and any(map(self._resize, targets, kind if type(kind) is tuple else [kind])):
            return self.call(func, *args, **kwargs)
        if "random" in about.effects:
            self.rng.before_draw([x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)])
        if self.batches_pushes and {"reads_table", "writes_table"}.intersection(about.effects):
            held = tables.accumulating()
            self.enter_batch(self.backward_pass if held is self._outer_batch else held)
        node = self.add(func, operands[0], None, operands[1])
        self._written.update(self._owners[self.node_of(target)] for target in targets)
        result = (targets[0] if len(returned) == 1 else tuple(targets)) if any(returned) else self._results(node, kind)
        if "random" in about.effects:
            self.rng.mark()
        return result if returned else None

    def enter_batch(self, batch: object | None) -> None:
        """Pushes in one batch make one update."""
        if batch is not self._batch:
            if self._batch is not None:
                self.add(tables.apply_pushes, (), None)
            if batch is not None:
                self.add(tables.hold_pushes, (), None)
            self._batch = batch

    def _operands(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.node_of(value)
        if isinstance(value, list | tuple):
            return [self._operands(item) for item in value]
        return self.substitute(value) if self.substitute and type(value) is float else value

    def _infer(self, func: Any, args: Any, kwargs: Any) -> Any:
        try:
            return infer(func, *fx.node.map_arg((args, kwargs), lambda node: node.meta["val"]))
        except _torch.compiler.NEEDS_VALUES:
            raise
        except (_torch.compiler.NO_SHAPE_FUNCTION, NotImplementedError) as error:
            self.refuse(
                f"the result of {func} cannot be worked out without running it ({str(error)[:100]})",
                "Use dense tensors, and give an operator of your own a torch.library.register_fake.",
            )

    def _results(self, node: fx.Node, kind: Any) -> Any:
        node.meta["val"] = kind
        if type(kind) is tuple:
            return [x and self._results(self.add(operator.getitem, (node, i), x), x) for i, x in enumerate(kind)]
        if kind is None:
            return None
        tensor = kind.empty()
        if kind.nbytes <= _POISONED_BYTES:  # should anything read it behind our back, the result is plainly wrong
            tensor.fill_(math.nan if kind.dtype.is_floating_point else 0)
        self._made[_torch.tensors.memory_id(tensor)] = weakref.ref(tensor.untyped_storage()), node
        self._bind(tensor, node)
        return tensor

    def _view(self, func: Any, operands: tuple[Any, Any], result: Any) -> Any:
        base = operands[0][0]
        if func in (aten.detach.default, aten.alias.default, aten.lift_fresh.default):
            self._bind(result, base)
            return result
        self.uses_offsets |= func is aten.as_strided.default and self._owners[base].op == "placeholder"
        node = self.add(func, operands[0], type_of(result), operands[1])
        for i, piece in enumerate([result] if isinstance(result, Tensor) else result):
            made = node if piece is result else self.add(operator.getitem, (node, i), type_of(piece))
            self._owners[self._bind(piece, made)] = self._owners[base]
        return result

    def _change_view(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """`t_` and the like: from here on, the tensor stands for a view of what it was."""
        tensor, name = args[0], traits(func).name
        packet = getattr(aten, name.removesuffix("_"), None)
        forms = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
        view = next((form for form in forms if traits(form).arguments == traits(func).arguments), None)
        if name == "detach_":
            return tensor
        if view is None or not traits(view).is_view or self.inputs.get(self.node_of(tensor)) is tensor:
            self.refuse(f"{name} changes the shape or the storage of a tensor", "Make a new tensor or a view instead.")
        return self._view(view, (self._operands(args), kwargs), func(*args, **kwargs))

    def _resize(self, tensor: Tensor, kind: TensorType) -> bool:
        """An empty `out=` takes the result's shape."""
        if tensor.shape == kind.shape:
            return False
        if tensor.numel() or self._owners[self.node_of(tensor)].op == "placeholder":
            self.refuse(
                f"this resizes its output from {list(tensor.shape)} to {list(kind.shape)}", "Give it that shape."
            )
        node = self.add(aten.empty.memory_format, [kind.shape], None, {"dtype": kind.dtype, "device": kind.device})
        node.meta["val"] = TensorType.of(tensor.resize_(kind.shape))
        self._made[_torch.tensors.memory_id(tensor)] = weakref.ref(tensor.untyped_storage()), self._bind(tensor, node)
        return True
