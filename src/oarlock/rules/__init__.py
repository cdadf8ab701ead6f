"""Sharding propagation, by factors as in Shardy. Pure: shapes and layouts in, layouts out."""

from oarlock.rules import indexing, layers, losses, products, reductions, shapes  # noqa: F401  (they fill the table)
from oarlock.rules.call import Call, Unbound
from oarlock.rules.elementwise import is_pointwise, pointwise
from oarlock.rules.factors import Factors
from oarlock.rules.lookup import Operation, add_user_rule, describe, has_user_rule
from oarlock.rules.notation import Notation
from oarlock.rules.solver import Choice, is_best_at_any_size, solve

__all__ = [
    "Call",
    "Choice",
    "Factors",
    "Notation",
    "Operation",
    "Unbound",
    "add_user_rule",
    "describe",
    "has_user_rule",
    "is_best_at_any_size",
    "is_pointwise",
    "pointwise",
    "solve",
]
