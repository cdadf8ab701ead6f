"""The errors of RPC, and how any exception is carried to another worker."""

from collections.abc import Callable
from typing import Any

from oarlock.errors import OarlockError


class RpcError(OarlockError):
    """A call could not be made, or a worker could not join its job."""


class WorkerLostError(RpcError, ConnectionError):
    """The other worker died, left, or can no longer be reached."""


class RpcTimeoutError(RpcError, TimeoutError):
    """No answer came in time. The call may still run."""


class RpcValueError(RpcError, ValueError):
    """A name, rank, option or message size is not one that the job accepts."""


class RpcTypeError(RpcError, TypeError):
    """A value cannot travel between workers, or an argument has the wrong type."""


def _builtin_base(kind: Any) -> Any:
    while kind.__module__ != "builtins":
        kind = kind.__base__
    return kind


def _rebuild(kind: type, args: tuple, attributes: dict[str, Any]) -> BaseException:
    base = _builtin_base(kind)
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    for name, value in attributes.items():
        object.__setattr__(error, name, value)
    return error


def reduce_error(error: BaseException, keep: Callable[[Any], Any] = lambda value: value) -> tuple:
    """A recipe for `error` that skips its class's `__init__`, with each of its values passed through `keep`.

    Pickle calls the class with `error.args`, which fails, or formats the message a second time, for any
    class whose `__init__` takes something other than what it passes up.
    """
    kind = error.__class__  # the original, if type(error) is a subclass that shows a traceback
    _, args, *state = _builtin_base(kind).__reduce__(error)
    attributes = dict(state[0] or {}) if state else {}
    if isinstance(with_slots := object.__getstate__(error), tuple):
        attributes.update(with_slots[1])
    return _rebuild, (kind, tuple(map(keep, args)), {name: keep(value) for name, value in attributes.items()})
