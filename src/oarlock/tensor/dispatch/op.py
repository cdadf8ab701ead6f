"""One spelling of an operation, as dispatch needs it, and the table of those that have code of their own."""

from collections.abc import Callable
from typing import Any

from oarlock import rules

Handler = Callable[["Op", tuple, dict[str, Any]], Any]

HANDLERS: dict[Any, Handler] = {}
"""By ATen name, for every native spelling, or by the function itself."""


def callable_of(func: Any) -> Callable[..., Any]:
    """An autograd Function is called through its `apply`."""
    return getattr(func, "apply") if isinstance(func, type) else func  # noqa: B009


class Op:
    __slots__ = ("composite", "func", "ignores_numbers", "inplace", "name", "rule", "run", "schemas", "user_rule")
    run: Handler

    def __init__(self, func: Any) -> None:
        operation = rules.describe(func)
        self.func = callable_of(func)
        self.name, self.inplace, self.rule = operation.name, operation.inplace, operation.rule
        self.schemas, self.composite = operation.schemas, operation.composite
        self.user_rule = rules.has_user_rule(func)
        self.ignores_numbers = self.rule is rules.pointwise
        """Whether one plan serves for any number. An optimizer passes new ones at every step."""


def handles(*targets: Any) -> Callable[[Handler], Handler]:
    """Register a handler for functions, and for strings of names with spaces between."""

    def register(handler: Handler) -> Handler:
        for target in targets:
            HANDLERS.update(dict.fromkeys(target.split() if isinstance(target, str) else [target], handler))
        return handler

    return register
