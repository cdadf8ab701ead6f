"""One spelling of an operation, as dispatch needs it, and the table of those that have code of their own."""

from collections.abc import Callable
from typing import Any

from oarlock import rules
from oarlock.comm.pairing.signature import digest

Handler = Callable[["Op", tuple, dict[str, Any]], Any]

HANDLERS: dict[Any, Handler] = {}
"""By ATen name, for every native spelling, or by the function itself."""
WITHOUT_FINGERPRINT: set[Handler] = set()
"""The handlers that compute no DistTensor, or that run the program's own code."""


def callable_of(func: Any) -> Callable[..., Any]:
    """An autograd Function is called through its `apply`."""
    return getattr(func, "apply") if isinstance(func, type) else func  # noqa: B009


class Op:
    run: Handler
    enter: Handler
    """What a program's own call goes to: `run`, under a fingerprint if it computes anything."""
    enter_eagerly: Handler
    """The same, or a quicker way to it, while nothing traces the call."""
    is_repeatable = True
    """Whether a view that it returned may be taken again by calling it again. A whole program may also write."""

    def __init__(self, func: Any) -> None:
        operation = rules.describe(func)
        self.func = callable_of(func)
        self.name, self.inplace, self.rule = operation.name, operation.inplace, operation.rule
        self.schemas, self.composite = operation.schemas, operation.composite
        self.user_rule = rules.has_user_rule(func)
        self.ignores_numbers = self.rule is rules.pointwise
        """Whether one plan serves for any number. An optimizer passes new ones at every step."""
        self.salt = digest(self.name)
        self.on_lists = self.name.startswith(("_foreach_", "_fused_", "_amp_foreach_"))


def handles(*targets: Any) -> Callable[[Handler], Handler]:
    """Register a handler for functions, and for names with spaces between. One that ends in `_` is in place only."""

    def register(handler: Handler) -> Handler:
        for target in targets:
            HANDLERS.update(dict.fromkeys(target.split() if isinstance(target, str) else [target], handler))
        return handler

    return register
