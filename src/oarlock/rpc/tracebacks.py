"""Copy an exception so that its `str` ends with the traceback from where it was raised.

Handlers must go on working, so the copy has equal arguments and attributes, and is of the same class. A built-in
class cannot be given another `__str__`, so the last argument is swapped for an equal one that prints the traceback
too. Where that would not show, the copy is of a subclass that has the same name and adds nothing else.
"""

import contextlib
import functools
import os
import traceback
from collections.abc import Iterator
from typing import Any

from oarlock.rpc.errors import RpcError, reduce_error

_TRACE = "_oarlock_traceback"


def with_traceback_text(error: BaseException, where: str) -> BaseException:
    """A copy of `error` that holds its traceback as text, and so holds no frames."""
    if not isinstance(error, Exception):
        # SystemExit and its like would end the process that waits for the result.
        cause, error = error, RpcError(f"{error!r} was raised {where}.")
        error.__cause__ = cause
    report = traceback.TracebackException.from_exception(error)
    report.__notes__ = None  # the copy has them already
    while len(report.stack) > 1 and report.stack[0].filename.startswith(os.path.dirname(__file__) + os.sep):
        del report.stack[0]
    # The report quotes the error's text. With the earlier hops left in it, it would double at each.
    earlier = vars(error).get(_TRACE, "")
    text = "".join(report.format()).replace(earlier, "").rstrip()
    return _with_trace(error, f"{earlier}\n\nRaised {where}:\n{text}")


def fresh(error: BaseException) -> BaseException:
    """A copy of `error` with no frames, to raise in place of one that is stored.

    Raising the stored one would tie it to the frames that it passes, and so keep their tensors and RRefs alive.
    """
    trace = vars(error).get(_TRACE)
    return _with_trace(error, trace) if trace else _plain_copy(error)


def annotations(error: BaseException) -> dict[str, Any]:
    """The notes and traceback of `error`, to send beside it, since a class with its own `__reduce__` may drop them."""
    return {name: vars(error)[name] for name in ("__notes__", _TRACE) if name in vars(error)}


def restore(error: BaseException, annotations: dict[str, Any]) -> BaseException:
    vars(error).update(annotations)  # not setattr, which a frozen dataclass refuses
    return fresh(error)


def _plain_copy(error: BaseException) -> BaseException:
    """A copy of the original class that prints as the original did; `error` itself if none can be made."""
    try:
        rebuild, recipe = reduce_error(error, lambda value: value.plain if isinstance(value, _Argument) else value)
        copy = rebuild(*recipe)
    except Exception:
        return error
    if isinstance(notes := vars(copy).get("__notes__"), list):
        vars(copy)["__notes__"] = list(notes)
    return copy


def _with_trace(error: BaseException, trace: str) -> BaseException:
    copy = _plain_copy(error)
    vars(copy)[_TRACE] = trace
    with contextlib.suppress(Exception):  # each step runs the class's own code
        for candidate in _candidates(copy, trace):
            if trace in str(candidate):
                copy = candidate
                if not isinstance(copy, SyntaxError):  # which Python prints without its str
                    return copy
                break
    notes = [note for note in vars(copy).get("__notes__", ()) if not str(note).startswith("\n\nRaised ")]
    vars(copy)["__notes__"] = [*notes, trace]
    return copy


def _candidates(error: BaseException, trace: str) -> Iterator[BaseException]:
    rebuild, (kind, args, attributes) = reduce_error(error)
    if args and type(args[-1]) in _ARGUMENTS:
        # KeyError prints its argument's repr, as does any error that has several.
        for endings in ((trace, ""), ("", trace)):
            last = _ARGUMENTS[type(args[-1])](args[-1])
            last.plain, (last.after_str, last.after_repr) = args[-1], endings
            yield rebuild(kind, (*args[:-1], last), attributes)
    yield rebuild(_subclass(kind), args, attributes)


class _Argument:
    """Equal to `plain`, and printed with more after it."""

    plain: Any
    after_str: str
    after_repr: str

    def __str__(self) -> str:
        return f"{self.plain}{self.after_str}"

    def __repr__(self) -> str:
        return f"{self.plain!r}{self.after_repr}"

    def __format__(self, spec: str) -> str:
        return format(self.plain, spec)

    def __reduce_ex__(self, _: Any) -> tuple:
        return type(self.plain), (self.plain,)


_ARGUMENTS = {kind: type(kind.__name__, (_Argument, kind), {}) for kind in (str, int, float, tuple)}


@functools.lru_cache(maxsize=256)
def _subclass(kind: Any) -> type:
    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__class__": property(lambda _: kind),
        "__str__": lambda error: f"{kind.__str__(error)}{vars(error).get(_TRACE, '')}",
        "__reduce_ex__": lambda error, _: (fresh, (_plain_copy(error),)),
    }
    return type(kind)(kind.__name__, (kind,), namespace)
