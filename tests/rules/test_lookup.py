import pytest
import torch
from torch import Tensor

from oarlock.errors import LayoutError
from oarlock.rules import Notation, describe

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("name", "inplace", "spellings"),
    [
        ("add", False, [torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__, aten.add, aten.add.Tensor]),
        ("add", True, [Tensor.add_, Tensor.__iadd__, aten.add_.Tensor]),
        ("matmul", False, [torch.matmul, Tensor.__matmul__, aten.matmul.default]),
        ("reflected_sub", False, [Tensor.__rsub__]),
    ],
)
def test_every_spelling_finds_the_same_rule(name, inplace, spellings):
    operations = [describe(spelling) for spelling in spellings]
    assert {(operation.name, operation.inplace) for operation in operations} == {(name, inplace)}
    assert len({operation.rule for operation in operations} - {None}) == 1


def test_another_librarys_operator_does_not_borrow_a_rule_by_its_name():
    @torch.library.custom_op("lookup_test::add", mutates_args=())
    def add(x: Tensor) -> Tensor:
        return x.cumsum(0)

    assert describe(torch.ops.lookup_test.add.default).rule is None


@pytest.mark.parametrize(
    ("text", "options", "problem"),
    [
        ("m k, k n", {}, "cannot read"),
        ("m ... -> m", {}, "cannot read"),
        ("m k -> m n", {}, r"no operand has \['n'\]"),
        ("m k -> m", {"summed": "j"}, r"no operand has \['j'\]"),
        ("m k -> m k", {"summed": "k"}, "cannot be summed"),
        ("m k -> m", {"summed": "k", "added": 1}, "no operand 1"),
    ],
)
def test_a_wrong_rule_is_refused_when_it_is_written(text, options, problem):
    with pytest.raises(LayoutError, match=problem):
        Notation(text, **options)
