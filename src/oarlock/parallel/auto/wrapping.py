"""What an object needs in order to stand as a module's `forward` attribute."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

from torch import nn


class ForwardWrapper:
    module: nn.Module
    own: Callable[..., Any] | None
    """The `forward` attribute that the module had before, if any."""

    def __deepcopy__(self, memo: dict) -> Self:
        copied = memo[id(self)] = object.__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    def __reduce__(self) -> tuple:
        """A pickled model has plain tensors, and opens with no oarlock."""
        return functools.partial, (self.own,) if self.own else (type(self.module).forward, self.module)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers and `generate` read from it what to pass."""
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        """What a method has, for code that takes `forward` apart."""
        if name in ("__name__", "__qualname__", "__code__", "__self__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)
