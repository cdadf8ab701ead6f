"""Rules written as text, such as "... k, n k, n -> ... n".

Operands, then results, are separated by commas. A word names a factor, `_` is a dimension that stays whole, `...` is
leading dimensions that broadcast, and a final `*` is all remaining dimensions, whole.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from oarlock.errors import LayoutError
from oarlock.rules.call import Call
from oarlock.rules.factors import Factors, broadcast, padded


class Notation:
    def __init__(
        self, text: str, summed: str = "", whole: str = "", added: int | None = None, empty_ok: bool = False
    ) -> None:
        self.text, self.added, self.empty_ok = text, added, empty_ok
        self.summed, self.whole = set(summed.split()), {"_", *whole.split()}
        sides = [[term.split() for term in side.split(",")] for side in text.split("->")]
        if len(sides) != 2 or not all(_is_term(term) for side in sides for term in side):
            raise LayoutError(f"cannot read the rule {text!r}. Write it like '... k, k n -> ... n', spaces included.")
        self.inputs, self.outputs = sides
        given, returned = ({word for term in side for word in term} for side in sides)
        if problem := self._problem(given, returned):
            raise LayoutError(f"the rule {text!r} is wrong: {problem}")

    def _problem(self, given: set[str], returned: set[str]) -> str | None:
        if unknown := (self.summed | self.whole | returned) - given - {"_", "*"}:
            return f"no operand has {sorted(unknown)}. Write `_` for a new dimension."
        if both := self.summed & (returned | self.whole):
            return f"{sorted(both)} cannot be summed and also be whole or in a result. Choose one."
        if any({"...", "*"} <= set(term) for term in self.inputs):
            return "an operand has both `...` and `*`. Use one."
        if self.added is not None and not 0 <= self.added < len(self.inputs):
            return f"there is no operand {self.added} to be added. Count them from 0."
        return None

    def __call__(self, call: Call) -> Factors | None:
        if (batch := self._batch(call)) is None:
            return None
        inputs = {t: self._labels(term, t, batch) for t, term in zip(call.tensors, self.inputs, strict=False)}
        terms = self.outputs * len(call.outputs) if len(self.outputs) == 1 else self.outputs
        if len(terms) != len(call.outputs):
            return None
        outputs = [self._result(term, t, batch) for t, term in zip(call.outputs, terms, strict=True)]
        if any(len(labels) != t.ndim for t, labels in [*inputs.items(), *zip(call.outputs, outputs, strict=True)]):
            return None
        added = call.tensors[self.added] if self.added is not None and self.added < len(call.tensors) else None
        summed = {*self.summed, *(range(len(batch)) if "..." in self.summed else ())}
        return Factors(inputs, outputs, summed=summed, added=added, empty_ok=self.empty_ok)

    def result_shapes(self, call: Call) -> list[tuple[int, ...]] | None:
        """For an operation that cannot run on meta tensors. None if the rule does not say, or the operands misfit."""
        if (batch := self._batch(call)) is None or any(w in ("_", "*") for term in self.outputs for w in term):
            return None
        sizes: dict[str, tuple[int, ...]] = {"...": tuple(batch)}
        for tensor, term in zip(call.tensors, self.inputs, strict=False):
            shape = tensor.shape[len(_leading(term, tensor)) :]
            for word, size in zip((w for w in term if w != "..."), shape, strict=False):
                if word not in ("_", "*") and sizes.setdefault(word, (size,)) != (size,):
                    return None
        if not all(word in sizes for term in self.outputs for word in term):
            return None
        return [tuple(size for word in term for size in sizes[word]) for term in self.outputs]

    def _batch(self, call: Call) -> Sequence[int] | None:
        try:
            return torch.broadcast_shapes(*map(_leading, self.inputs, call.tensors))
        except RuntimeError:
            return None

    def _named(self, term: list[str]) -> list[Hashable]:
        return [None if word in self.whole else word for word in term if word not in ("...", "*")]

    def _labels(self, term: list[str], tensor: Tensor, batch: Sequence[int]) -> list[Hashable]:
        labels = [*broadcast(_leading(term, tensor), batch), *self._named(term)]
        return padded(labels, tensor) if "*" in term else labels

    def _result(self, term: list[str], tensor: Tensor, batch: Sequence[int]) -> list[Hashable]:
        leading = [None if "..." in self.whole else dim for dim in range(len(batch) if "..." in term else 0)]
        labels = [*leading, *self._named(term)]
        return padded(labels[: tensor.ndim], tensor) if "*" in term else labels


def _is_term(words: list[str]) -> bool:
    middle = words[words[:1] == ["..."] : len(words) - (words[-1:] == ["*"])]
    return all(word.isidentifier() for word in middle)


def _leading(term: list[str], tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape[: max(tensor.ndim - len(term) + 1, 0)]) if "..." in term else ()
