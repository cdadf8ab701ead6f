"""Faults that users of other systems reported, from the outside samples."""

import contextlib
import functools
import runpy

import pytest

import oarlock as ol
from tests.oracle import assert_same

SPECS = {"R": ol.Replicate(), "S0": ol.Shard(0), "S1": ol.Shard(1)}


@functools.cache
def load_cases(path):
    return {name: case for name, case in runpy.run_path(str(path)).items() if name.startswith("case_")}


@pytest.mark.ranks(2, 3)
def test_every_reported_case_gives_the_one_process_answer(shared):
    mesh, cases = ol.init_mesh(x=-1), load_cases(shared / "cases" / "tensor_cases.py")
    assert len(cases) >= 20
    for name, case in cases.items():
        with ol.exact_rng() if "matches_single" in name else contextlib.nullcontext():
            got = case(lambda t, spec: ol.shard_tensor(t, mesh, [SPECS[spec]]))
        assert_same(got, case(lambda t, spec: t), name)
