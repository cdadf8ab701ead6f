"""The `nn.Module` around a translated program."""

import keyword
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.paddle.description import shown
from oarlock.paddle.freezing import freeze
from oarlock.paddle.interpreter.feeds import bind_feeds
from oarlock.paddle.interpreter.steps import Scope, execute
from oarlock.paddle.interpreter.values import Run, tensor
from oarlock.paddle.translation import Translation
from oarlock.paddle.translation.training import GRADIENT

if TYPE_CHECKING:
    from oarlock.static import Program

_CPU = torch.device("cpu")
_MAX_NESTING = 8
# The names that Paddle gives to plain tensors. They alone tell an exported buffer, such as a mask, from a weight.
_NOT_PARAMETER = re.compile(r"(^|[._])tmp_\d|^_?generated_(tensor|var)")


def _outputs(names: Sequence[str], scope: Scope, run: Run) -> list[Any]:
    """Tensors, or lists of them for Paddle's tensor arrays."""
    values = [scope[name] for name in names]
    return [list(value) if type(value) is tuple else tensor(value, run.device).contiguous() for value in values]


class Frozen:
    """A model fixed at one set of weights. It is called like the model, on the CPU, and records no gradients."""

    def __init__(self, translation: Translation, state: Mapping[str, Tensor]) -> None:
        if translation.rewritten:
            raise UnsupportedError(f"The model changes {shown(translation.rewritten[0])} as it runs. Call it unfrozen.")
        if any(type(x) not in (Tensor, nn.Parameter) or not x.is_cpu for x in state.values()):
            raise UnsupportedError("Only a model with plain CPU weights can be frozen. Call it unfrozen.")
        self._translation = translation
        constants = translation.known | {name: value.detach().clone() for name, value in state.items()}
        inputs = {feed.name for feed in translation.feeds}
        self._steps, self._constants = freeze(translation.forward, constants, inputs, set(translation.fetches))

    @torch.no_grad()
    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Tensor]:
        translation = self._translation
        scope = self._constants | bind_feeds(translation.feeds, translation.read, args, kwargs, _CPU)
        run = Run(_CPU, rings=translation.rings)
        execute(self._steps, scope, run)
        return _outputs(translation.fetches, scope, run)


@dataclass(slots=True)
class _LastCall:
    """Kept apart from the module's attributes, where a tracer would take a change for a side effect."""

    inputs: dict[str, tuple[torch.Size, torch.dtype]] | None = None


class Layer(nn.Module):
    """Holds the tensors whose Paddle names share a prefix, so that `named_parameters()` gives those very names."""


class Model(nn.Module):
    """A Paddle program as a module, made by `ol.paddle.load`.

    Call it with its inputs, by position or by name, for the list of its outputs. It runs in one process, unless it has
    collectives or sharded parameters: then every rank that takes part must call it.

    Args:
        translation: The translated program.
        state: Its weights, by their names in the program.

    Attributes:
        feed_names: The names of the inputs, in order.
        fetch_names: The names of the outputs, in order.
    """

    def __init__(self, translation: Translation, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._translation = translation
        self.feed_names = [feed.name for feed in translation.feeds]
        self.fetch_names = list(translation.fetches)
        self._last_call = _LastCall()
        self._homes: dict[str, tuple[nn.Module, str]] = {}
        variables = [translation.variable(name) for name in state]
        # Paddle 2 exports mark no variable as a parameter, and some exports mark every one as frozen.
        marked = any(variable.is_parameter for variable in variables)
        some_train = any(variable.is_parameter and not variable.stop_gradient for variable in variables)
        prefixes = {".".join(name.split(".", n)[:-1]) for name in state for n in range(1, _MAX_NESTING + 1)}
        for variable in variables:
            name, value = variable.name, state[variable.name]
            owner, key = self._homes[name] = self._place(f"{name}_" if name in prefixes else name)
            changes = name in translation.updated or name in translation.rewritten
            learned = (variable.is_parameter or not marked) and not _NOT_PARAMETER.search(name)
            if value.is_floating_point() and learned and not changes:
                owner.register_parameter(key, nn.Parameter(value, not (some_train and variable.stop_gradient)))
            else:
                owner.register_buffer(key, value)
        self.train(not translation.saved_for_inference)

    def _place(self, name: str) -> tuple[nn.Module, str]:
        """Where a tensor is kept. A part of a name that a Module already has gains underscores."""
        # Attribute names end up in the code that torch.fx and torch.export generate, so they keep only plain letters.
        parts = [re.sub(r"[^A-Za-z0-9_]", "_", part) or "_" for part in name.split(".", _MAX_NESTING)]
        *path, last = [f"{part}_" if keyword.iskeyword(part) else part for part in parts]
        owner: nn.Module = self
        for part in path:
            children = _torch.modules.children_table(owner)
            while part not in children and (hasattr(type(owner), part) or hasattr(owner, part)):
                part += "_"
            if part not in children:
                owner.add_module(part, Layer())
            owner = owner.get_submodule(part)
        while hasattr(type(owner), last) or hasattr(owner, last):
            last += "_"
        return owner, last

    @property
    def variables(self) -> dict[str, Tensor]:
        """The parameters and buffers, by their exact names in the program."""
        return {name: getattr(owner, key) for name, (owner, key) in self._homes.items()}

    @property
    def table_ids(self) -> dict[str, int]:
        """The `table_id` of the sparse table behind each `sparse_embedding`, by the name of its weight."""
        return dict(self._translation.table_ids)

    @property
    def program(self) -> "Program":
        """The forward pass as a static program, for the sizes of the last call."""
        from oarlock.paddle.program import program_of  # the tracer is slow to import, and most calls never need it

        device, last = next((value.device for value in self.variables.values()), _CPU), self._last_call.inputs
        try:
            return program_of(self, self._translation, last or {}, device)
        finally:
            self._last_call.inputs = last

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any], stepping: bool) -> tuple[Scope, Run]:
        translation, state = self._translation, self.variables
        device = next((value.device for value in state.values()), None)
        given = {name: value for name, value in kwargs.items() if name not in translation.cut_counts}
        feeds = bind_feeds(translation.feeds, translation.read, args, given, device)
        if not torch.compiler.is_compiling():
            self._last_call.inputs = {name: (value.shape, value.dtype) for name, value in feeds.items()}
        device = device or next((value.device for value in feeds.values()), _CPU)
        counts = {name: torch.as_tensor(value, device=device) for name, value in kwargs.items() if name not in given}
        run = Run(device, self.training, stepping, translation.rings, counts)
        scope = translation.known | state | feeds
        rewritten = [name for name in translation.rewritten if name in state]
        # Results may be views of the old value, and must not see the write at the end.
        scope.update((name, state[name].clone()) for name in rewritten)
        execute(translation.forward, scope, run)
        self._store(rewritten, scope, run)
        return scope, run

    def _store(self, names: Sequence[str], scope: Scope, run: Run) -> None:
        for name in names:
            target = getattr(*self._homes[name])
            if scope[name] is not target:
                with torch.no_grad():
                    target.copy_(tensor(scope[name], run.device).reshape(target.shape))

    def forward(self, /, *args: Any, **kwargs: Any) -> list[Tensor]:
        return _outputs(self._translation.fetches, *self._run(args, kwargs, stepping=False))

    def step(self, /, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Run a training program once as Paddle would: forward, backward and its own optimizer.

        It takes the inputs and returns the outputs of a call.

        Raises:
            UnsupportedError: The program has no backward pass, or its optimizer cannot run or updates a frozen weight.
        """
        translation = self._translation
        loss, trained = translation.parts.loss, translation.parts.trained
        if loss is None:
            raise UnsupportedError(f"{translation.description.path} has no backward pass. Train it with torch.optim.")
        if translation.why_no_step:
            raise UnsupportedError(f"{translation.description.path} {translation.why_no_step}. Use torch.optim.")
        state = self.variables
        if frozen := [name for name in trained if not state[name].requires_grad]:
            raise UnsupportedError(f"The program's optimizer updates {frozen[0]}, which is frozen. Use torch.optim.")
        # A whole backward pass, unlike autograd.grad, also reaches the tables that no parameter leads to.
        earlier = {parameter: parameter.grad for parameter in self.parameters()}
        self.zero_grad()
        try:
            with torch.enable_grad():
                scope, run = self._run(args, kwargs, stepping=True)
                execute(translation.seed, scope, run)
                scope[loss].backward(tensor(scope[loss + GRADIENT], run.device).reshape(scope[loss].shape))
            for name in trained:
                gradient = state[name].grad
                scope[name + GRADIENT] = torch.zeros_like(state[name]) if gradient is None else gradient
        finally:
            for parameter, gradient in earlier.items():
                parameter.grad = gradient
        with torch.no_grad():
            outputs = [output.clone() for output in _outputs(translation.fetches, scope, run)]
            execute(translation.update, scope, run)
        self._store(list(state), scope, run)
        return outputs

    def frozen(self) -> Frozen:
        """A faster function for inference. It has its own copy of the weights, and does not follow later changes."""
        return Frozen(self._translation, self.variables)

    def extra_repr(self) -> str:
        return f"{self._translation.description.path.name!r}, inputs={self.feed_names}"
