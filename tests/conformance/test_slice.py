"""A seeded slice of what `make conformance` runs whole."""

import random

import pytest

from tests.conformance.suite import operators, run_operator


@pytest.mark.ranks(2, 3, 4)
def test_a_slice_of_pytorchs_operator_suite(world):
    checks = 0
    for name in random.Random(world).sample(sorted(operators()), {2: 60, 3: 20, 4: 12}[world]):
        outcome = run_operator(name, most_samples=2)
        assert not outcome.wrong and not outcome.errors, (name, outcome)
        checks += outcome.checks
    assert checks > 100
