"""A run of kernels with no communication between them, as one compiled function of this rank's shards.

The function is written out as Python, with the sizes that vary as arguments. So equal layers, and all lengths, have one
text and are compiled once. `torch.compile` guards it, and whether it recompiles changes no collective.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from oarlock import _torch, comm
from oarlock.comm.pairing.signature import Fingerprinted, digest
from oarlock.comm.pairing.trail import note
from oarlock.errors import LayoutError
from oarlock.tensor.compiling.forms import Renaming
from oarlock.tensor.compiling.probes import Call, NotLocal, Probe
from oarlock.tensor.dispatch.fingerprints import fingerprint_of
from oarlock.tensor.dispatch.reshard_cache import cached_reshard
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.resharding.resharder import Resharder
from oarlock.tensor.spec import Spec

_NAME = "compiled code"
_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_files = itertools.count()


class _Function:
    def __init__(self, text: str, constants: tuple, backend: Any, is_dynamic: bool) -> None:
        self._text, self._constants, self._backend, self._is_dynamic = text, constants, backend, is_dynamic
        self._compiled = self._compile()
        self._ran: list[tuple[Callable[..., Any], tuple, Any]] = []

    def _compile(self) -> Callable[..., Any]:
        names = {f"c{i}": value for i, value in enumerate(self._constants)}
        names |= {"__name__": __name__, "require": _torch.compiler.require_true}
        exec(compile(self._text, f"<oarlock segment {next(_files)}>", "exec"), names)
        return torch.compile(names["segment"], backend=self._watched, fullgraph=True, dynamic=self._is_dynamic)

    def _watched(self, module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        compiled = self._backend(module, examples)

        def run(*args: Any) -> Any:
            self._ran.append((compiled, args, results := compiled(*args)))
            return results

        return run

    def __call__(self, shards: list[Tensor], sizes: list[int]) -> tuple[Any, "_Direct | None"]:
        """The results, and a quicker way to them for the same sizes."""
        try:
            results = self._compiled(*shards, *sizes)
        except Exception as error:
            if not _torch.compiler.is_recompile_limit(error):
                raise
            # Run eagerly on one rank alone, it would give that rank's gradients to the buckets in another order.
            self._compiled = self._compile()
            results = self._compiled(*shards, *sizes)
        ran, self._ran = self._ran, []
        return results, _Direct.of(shards, results, *ran[0]) if len(ran) == 1 else None


class _Direct(NamedTuple):
    """The backend's own callable. Entering Dynamo would take longer than a small segment's kernels."""

    fits: Callable[..., bool]
    compiled: Callable[..., Any]
    sizes: list[int]
    arguments: list[int]
    """Places among the shards and then `sizes`."""
    results: list[int]

    @staticmethod
    def of(shards: list[Tensor], results: Any, compiled: Any, args: tuple, returned: Any) -> "_Direct | None":
        sizes = [arg for arg in args if type(arg) is int]
        given, made = list(map(id, (*shards, *sizes))), list(map(id, returned))
        is_distinct = len(set(map(id, shards))) == len(shards)
        if not (is_distinct and set(map(id, args)) <= set(given) and set(map(id, results)) <= set(made)):
            return None
        arguments, places = [given.index(id(arg)) for arg in args], [made.index(id(each)) for each in results]
        return _Direct(_torch.compiler.tensor_guard(shards), compiled, sizes, arguments, places)

    def __call__(self, shards: list[Tensor]) -> list[Tensor]:
        returned = self.compiled(*map([*shards, *self.sizes].__getitem__, self.arguments))
        return [returned[place] for place in self.results]


_function_for = functools.lru_cache(maxsize=1024)(_Function)


class Segment:
    def __init__(self, writer: "Writer", function: _Function, results: list[tuple[fx.Node, Any, list[Probe]]]) -> None:
        self._function, self._peers, self._sizes = function, writer.peers, writer.sizes
        self._inputs = [(node, how) for node, how, _ in writer.inputs.values()]
        self._operands = list(dict.fromkeys(node for node, _ in self._inputs))
        self._digest = digest(" ".join(writer.program))
        self._results = [(node, kind, [(p.spec, writer.places[id(p)]) for p in own]) for node, kind, own in results]
        self._direct: _Direct | None = None

    def __call__(self, renaming: Renaming, values: dict[fx.Node, Any]) -> None:
        fingerprint = 0
        if self._peers:
            operands = [values[renaming[node]] for node in self._operands]
            fingerprint = fingerprint_of(_NAME, [self._digest, torch.is_grad_enabled(), *operands], self._peers)
        shards = []
        with Fingerprinted(fingerprint):
            for node, how in self._inputs:
                local = operand._local if type(operand := values[renaming[node]]) is DistTensor else operand
                shards.append(local if how is None else cached_reshard(operand, local, how))
        if (direct := self._direct) is not None and direct.fits(*shards):
            results = direct(shards)
        else:
            results, self._direct = self._function(shards, self._sizes)
        computed = iter(results)
        for node, kind, own in self._results:
            tensors = [_wrapped(next(computed), spec, place, fingerprint) for spec, place in own]
            values[renaming[node]] = tensors[0] if kind is None else kind(tensors)


def _wrapped(local: Tensor, spec: Spec, place: int, fingerprint: int) -> DistTensor:
    if local.shape != spec.local_shape or local.dtype is not spec.dtype:
        raise LayoutError(
            f"torch.compile: rank {comm.rank()}'s shard of a result should be {spec.dtype} {list(spec.local_shape)}, "
            f"and the backend gave {local.dtype} {list(local.shape)}. Try backend='aot_eager'."
        )
    tensor = wrap(spec.conformed(local), spec)
    tensor._made = fingerprint and note(_NAME, place, (fingerprint,))
    return tensor


class Writer:
    """Collects a segment's calls."""

    def __init__(self) -> None:
        self.peers: tuple[int, ...] = ()
        self.inputs: dict[tuple, tuple[fx.Node, Resharder | None, tuple[int, ...]]] = {}
        """Each with its reshard, and its local shape after that."""
        self.sizes: list[int] = []
        self.program: list[str] = []
        """The calls on global tensors, which are the same on every rank."""
        self.places: dict[int, int] = {}
        """The results, by id. `_calls` keeps them alive."""
        self._calls: list[Call] = []
        self._lines: list[str] = []
        self._constants: list[Any] = []

    @property
    def kernels(self) -> int:
        return sum(not call.is_view for call in self._calls)

    def add(self, call: Call, nodes: dict[int, fx.Node], varying: Collection[int], example: Tensor) -> None:
        """`nodes` has the operands that exist already, by id. `varying` has the numbers that follow from sizes.

        Raises `NotLocal`, with nothing changed, if the call cannot join.
        """
        is_tracked = torch.is_grad_enabled()
        hows = {i: how for i, _, how in call.plan.reshards if how.steps or is_tracked}
        for i, operand in enumerate(call.operands):
            if id(operand) not in nodes and (i in hows or id(operand) not in self.places):
                raise NotLocal
        if self._calls and call.plan.peers != self.peers:
            raise NotLocal
        arguments = self._spelled((call.args, tuple(call.kwargs.items())), itertools.repeat("_"), (), None)
        names = [self._name(operand, nodes, hows.get(i)) for i, operand in enumerate(call.operands)]
        self.peers = call.plan.peers or ()
        self._calls.append(call)
        self.program += call.plan.op.name, arguments, *names
        results = [f"v{self.places.setdefault(id(probe), len(self.places))}" for probe in call.results]
        target = ", ".join(results) + "," * (not isinstance(example, Tensor))
        self._lines.append(f"{target} = {self._expression(call, names, varying, example)}")

    def _name(self, operand: Tensor, nodes: dict[int, fx.Node], how: Resharder | None) -> str:
        if id(operand) in self.places:
            return f"v{self.places[id(operand)]}"
        if (key := (node := nodes[id(operand)], how and how.key)) not in self.inputs:
            if how is not None:
                shape = how.target.local_shape(how.target.mesh.coordinate(comm.rank()) or ())
            else:
                shape = operand.spec.local_shape if isinstance(operand, Probe) else tuple(operand.shape)
            self.inputs[key] = node, how, shape
        return f"x{list(self.inputs).index(key)}"

    def _size(self, size: int, varies: bool) -> str:
        if not varies:
            return str(size)
        self.sizes.append(size)
        return f"n{len(self.sizes) - 1}"

    def _constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def _spelled(self, value: Any, names: Any, varying: Collection[int], constant: Callable[[Any], str] | None) -> str:
        if isinstance(value, Tensor):
            return next(names)
        if type(value) is int:
            return self._size(value, value in varying)
        if type(value) is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or value is ... or type(value) in (bool, float, str):
            return repr(value)
        if isinstance(value, _CONSTANTS):  # a device differs by rank
            return constant(value) if constant else str(getattr(value, "type", value))
        if not isinstance(value, slice | list | tuple):
            raise NotLocal
        parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        items = "".join(f"{self._spelled(item, names, varying, constant)}, " for item in parts)
        return f"[{items}]" if isinstance(value, list) else f"{'slice' * isinstance(value, slice)}({items})"

    def _expression(self, call: Call, names: list[str], varying: Collection[int], example: Any) -> str:
        func: Any = call.plan.op.func
        kernel, spec = call.plan.kernel, call.results[0].spec
        if kernel == "contiguous":
            return f"{names[0]}.contiguous().clone()"
        if kernel in ("reshape", "expand"):
            sizes = [self._size(n, type(at) is not int) for n, at in zip(spec.local_shape, example.shape, strict=True)]
            return f"{names[0]}.{kernel}([{', '.join(sizes)}])" + ".clone()" * (not call.is_view)
        if kernel == "split":
            dim = next((d for d, size in enumerate(call.operands[0].shape) if size != spec.shape[d]), 0)
            pieces = f"{names[0]}.chunk({len(call.results)}, {dim})"
            return pieces if call.is_view else f"[piece.clone() for piece in {pieces}]"
        remaining, method = iter(names), getattr(func, "__name__", "")
        args = [self._spelled(value, remaining, varying, self._constant) for value in call.args]
        args += [f"{name}={self._spelled(v, remaining, varying, self._constant)}" for name, v in call.kwargs.items()]
        if method == "__get__":
            return f"{args[0]}.{func.__self__.__name__}"
        if method == "__getitem__":
            return f"{args[0]}[{args[1]}]"
        if getattr(Tensor, method, None) is func:
            return f"{args[0]}.{method}({', '.join(args[1:])})"
        return f"{self._constant(func)}({', '.join(args)})"

    def finish(
        self,
        results: list[tuple[fx.Node, Any, list[Probe]]],
        detached: Collection[fx.Node],
        shapes: Mapping[fx.Node, tuple],
        backend: Any,
    ) -> Segment:
        """`results` has each wanted node, its kind of container, and its tensors. In `shapes`, None varies."""
        fixed = [
            f"require(x{i}.size({dim}) == {size})"
            for i, (node, _, shape) in enumerate(self.inputs.values())
            for dim, size in enumerate(shape)
            if shapes[node][dim] is not None
        ]
        names = [*[f"x{i}" for i in range(len(self.inputs))], *[f"n{i}" for i in range(len(self.sizes))]]
        returned = "".join(
            f"v{self.places[id(probe)]}{'.detach()' * (node in detached)}, "
            for node, _, own in results
            for probe in own
        )
        text = "\n    ".join([f"def segment({', '.join(names)}):", *fixed, *self._lines, f"return {returned}"])
        is_dynamic = bool(self.sizes) or any(None in shapes[node] for node, _, _ in self.inputs.values())
        return Segment(self, _function_for(text, tuple(self._constants), backend, is_dynamic), results)
