"""Compare with real Paddle. `make test-paddle` records the references and names this file; `make test` skips it."""

import numpy as np
import torch

import oarlock as ol
from tests.paddle.real.references import cases, check, feeds, group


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
    assert ol.paddle.load(folder).step(**feeds(arrays, 0))[0].isfinite()  # from its startup program
    model = ol.paddle.load(folder, state=group(arrays, "init"), fetch=arrays["fetch"].tolist())
    for step in range(4):
        check(model.step(**feeds(arrays, step)), arrays, step)
    want = {name: torch.from_numpy(value) for name, value in group(arrays, "final").items()}
    torch.testing.assert_close(model.variables, want, rtol=1e-4, atol=1e-5)
