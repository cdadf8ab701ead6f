"""Compare with real Paddle. `make test-paddle` records the references and names this file; `make test` skips it."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import oarlock as ol

REFERENCES = Path(os.environ["PADDLE_REFERENCES"])


def cases(*kinds):
    folders = sorted(folder for kind in kinds for folder in REFERENCES.glob(f"*/{kind}_*"))
    assert folders, f"no references in {REFERENCES}"
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: f"{folder.parent.name}/{folder.name}")


def group(arrays, label):
    return {key.split(":", 1)[1]: arrays[key] for key in arrays if key.startswith(f"{label}:")}


def feeds(arrays, run):
    offsets = group(arrays, f"lod{run}")
    values = {name: torch.from_numpy(value) for name, value in group(arrays, f"in{run}").items()}
    return {
        name: (value, torch.from_numpy(offsets[name])) if name in offsets else value for name, value in values.items()
    }


def check(got, arrays, run):
    want, wrong = group(arrays, f"out{run}"), []
    assert len(got) == len(want)
    for index, value in enumerate(got):
        try:
            torch.testing.assert_close(value, torch.from_numpy(want[str(index)]), rtol=1e-4, atol=1e-5, equal_nan=True)
        except AssertionError as error:
            wrong.append(f"output {index}: {' '.join(str(error).split())}")
    assert not wrong, "\n".join(wrong)


@cases("op", "model")
def test_outputs_are_paddles(folder):
    model, arrays = ol.paddle.load(folder), np.load(folder / "io.npz")
    for run in (0, 1):
        check(model(**feeds(arrays, run)), arrays, run)
        check(model.frozen()(**feeds(arrays, run)), arrays, run)


@cases("op", "model")
def test_every_weight_gets_a_finite_gradient(folder):
    model = ol.paddle.load(folder).train()
    if weights := [weight for weight in model.parameters() if weight.requires_grad]:
        total = sum(x.sin().sum() for x in model(**feeds(np.load(folder / "io.npz"), 1)) if x.requires_grad)
        assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(total, weights))


@cases("train")
def test_training_follows_paddles(folder):
    arrays = np.load(folder / "io.npz")
    model = ol.paddle.load(folder, state=group(arrays, "init"))
    for step in range(4):
        check(model.step(**feeds(arrays, step)), arrays, step)
    want = {name: torch.from_numpy(value) for name, value in group(arrays, "final").items()}
    torch.testing.assert_close(model.variables, want, rtol=1e-4, atol=1e-5)
