"""Reading a `Partial` tensor as a number, for which DTensor gives this rank's term."""

from typing import Any

from oarlock.errors import UnsupportedError

NAMES = ("item", "is_nonzero", "__bool__", "__int__", "__float__", "__complex__", "__index__")


def whole_value(name: str, tensor: Any) -> Any:
    """The tensor to read. A sum is refused: a program that adds the ranks' numbers up would count it twice."""
    if any(placement.is_partial("sum") and type(placement).__name__ == "Partial" for placement in tensor.placements):
        raise UnsupportedError(
            f"{name}: this tensor is a sum that the ranks have yet to make, and DTensor would read this rank's term. "
            "Read full_tensor() on every rank for the value, or to_local() for the term."
        )
    return tensor.full_tensor()
