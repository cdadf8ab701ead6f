"""The built-in rules by ATen name, which every spelling of an operation shares."""

from collections.abc import Callable
from typing import Any

from oarlock.rules.call import Call
from oarlock.rules.factors import Factors
from oarlock.rules.notation import Notation

Rule = Callable[[Call], Factors | None]
"""None means that the rule does not cover this call."""

RULES: dict[str, Rule] = {}


def rule_for(names: str) -> Callable[[Rule], Rule]:
    """Register a function for each of the operations named, with spaces between."""

    def register(function: Rule) -> Rule:
        for name in names.split():
            if RULES.setdefault(name, function) is not function:
                raise ValueError(f"{name} has two rules")
        return function

    return register


def rule(names: str, text: str, **options: Any) -> None:
    rule_for(names)(Notation(text, **options))
