"""Training steps that must give the same with a table as with `nn.Embedding`."""

import torch
from torch import nn

import oarlock as ol
from oarlock import sparse

LR = 0.1


class Net(nn.Module):
    def __init__(self, dense=False, servers=None):
        super().__init__()
        torch.manual_seed(0)
        weight, self.head = torch.randn(9, 3), nn.Linear(3, 1)
        if dense:
            self.rows = nn.Embedding(9, 3, _weight=weight)
        else:
            self.rows = sparse.Embedding(sparse.Table(3, sparse.SGD(LR), servers=servers))
            self.rows.table.assign(torch.arange(9), weight)

    def forward(self, ids):
        return self.head(self.rows(ids)).square().mean()

    def weights(self):
        rows = self.rows.weight if isinstance(self.rows, nn.Embedding) else self.rows.table.export()["weight"]
        return [(x.full_tensor() if ol.is_dist(x) else x).detach() for x in (rows, self.head.weight)]


def plain(model, optimizer, losses, scaler):
    next(losses).backward()
    optimizer.step()


def clipped_by_norm(model, optimizer, losses, scaler):
    next(losses).backward()
    next(losses).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return float(norm)


def clipped_by_value_and_maximum(model, optimizer, losses, scaler):
    next(losses).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.05)
    next(losses).backward()
    norm = nn.utils.clip_grad_norm_(model.rows.parameters(), 0.02, norm_type="inf")
    optimizer.step()
    return float(norm)


def scaled_and_clipped(model, optimizer, losses, scaler):
    scaler.scale(next(losses)).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()


def scaled_with_overflow(model, optimizer, losses, scaler):
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(next(losses) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


def discarded(model, optimizer, losses, scaler):
    for clear in (optimizer.zero_grad, model.zero_grad, lambda: model.zero_grad(set_to_none=False)):
        next(losses).backward()
        clear()
        plain(model, optimizer, losses, scaler)


def in_eval_mode(model, optimizer, losses, scaler):
    plain(model.eval(), optimizer, losses, scaler)


def with_a_closure(model, optimizer, losses, scaler):
    optimizer.step(lambda: next(losses).backward() or 0.0)


def clipped_over_the_groups(model, optimizer, losses, scaler):
    """Within the closure, as Lightning does."""
    norms = []

    def closure():
        next(losses).backward()
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad.div_(2)
        norms.append(nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 0.1))

    optimizer.step(closure=closure)
    return float(norms[0])


def never_zeroed(model, optimizer, losses, scaler):
    plain(model, optimizer, losses, scaler)
    plain(model, optimizer, losses, scaler)
    optimizer.step()


RECIPES = [
    plain,
    clipped_by_norm,
    clipped_by_value_and_maximum,
    scaled_and_clipped,
    scaled_with_overflow,
    discarded,
    in_eval_mode,
    with_a_closure,
    clipped_over_the_groups,
    never_zeroed,
]


def follow(recipe, model, optimizer=None, run=None):
    """What two steps of the recipe return, and the weights after them."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=LR)
    generator, scaler, results = torch.Generator().manual_seed(1), torch.amp.GradScaler("cpu"), []
    losses = ((run or model)(torch.randint(9, (4,), generator=generator)) for _ in range(99))
    for _ in range(2):
        optimizer.zero_grad()
        results.append(torch.tensor(recipe(model, optimizer, losses, scaler) or 0.0))
    return results, model.weights()
