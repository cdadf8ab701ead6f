"""Spare a dry run the blocks that would do just what an earlier one did, so that its time does not grow with depth."""

import re
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from oarlock._torch.tree import leaves, tensors_in
from oarlock.tensor import DistTensor
from oarlock.tensor.local import layout_of

_NUMBERING = re.compile("idx|index|layer_(id|num)")
"""The attributes by which alike blocks differ."""


class Repeats:
    """A skipped block returns what the block before it did. So it must be one whose result is like that one's."""

    def __init__(self) -> None:
        self.models: dict[str, str] = {}
        """For each block that was skipped, the one that stands for it."""
        self._runs: dict[Hashable, list[tuple[str, Hashable]]] = {}
        self._last: Any = None

    def wrap(self, name: str, block: nn.Module) -> Callable[..., Any]:
        own, structure = block.forward, _structure(block)

        def forward(*args: Any, **kwargs: Any) -> Any:
            runs = self._runs.setdefault((structure, _outline((args, kwargs))), [])
            # The first of a kind also pays for what they all share, such as a mask.
            if len(runs) > 1 and runs[-1][1] == _outline(self._last) and _leads_to(self._last, (args, kwargs)):
                self.models[name] = runs[-1][0]
            else:
                self._last = own(*args, **kwargs)
                runs.append((name, _outline(self._last)))
            return self._last

        return forward


def _leads_to(result: Any, arguments: Any) -> bool:
    """Otherwise the caller does something between its blocks, whose graph would be lost."""
    return any(tensor is given for tensor in tensors_in([result])[:1] for given in tensors_in(arguments))


def _structure(block: nn.Module) -> Hashable:
    def settings(module: nn.Module) -> tuple:
        simple = ((key, value) for key, value in vars(module).items() if type(value) in (bool, int, float, str))
        return type(module), *(item for item in simple if not _NUMBERING.search(item[0]))

    return tuple(map(settings, block.modules())), tuple((n, _outline(p)) for n, p in block.named_parameters())


def _outline(value: Any) -> Hashable:
    def of(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf if isinstance(leaf, bool | int | float | str) else type(leaf)
        return layout_of(leaf) if isinstance(leaf, DistTensor) else leaf.shape, leaf.dtype, leaf.requires_grad

    return tuple(map(of, leaves(value)))
