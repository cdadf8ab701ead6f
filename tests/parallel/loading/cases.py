"""Datasets, collate functions and streams for the loader's tests, whose oracle is the same loader iterated plainly."""

import collections
import random
import types

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

import oarlock as ol
from oarlock._torch import tree

Row = collections.namedtuple("Row", "ids label")
NOISE = np.random.default_rng(0)


class Rows(Dataset):
    def __init__(self, make, size=23):
        self.make, self.size, self.read = make, size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        return self.make(index)


class Opaque:
    def __init__(self, value):
        self.value = value


class Noisy:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(3)

    def __call__(self, index):
        return index + torch.rand(2, generator=self.generator)


class PadsAsItReads(Rows):
    def __getitems__(self, indices):
        return [torch.full((1,), max(indices))] * len(indices)


def ragged(index):
    return Row(torch.arange(1, 2 + index * 7 % 5), np.float32(index))


def padded(rows, side="right"):
    ids = pad_sequence([row.ids for row in rows], batch_first=True, padding_side=side)
    return {"ids": ids, "labels": torch.tensor([row.label for row in rows]), "longest": ids.shape[1]}


def mixed(rows):
    x = torch.stack(rows)
    return torch.rand(()) * x + x[torch.randperm(len(x))]


def module_noise(index):
    return torch.tensor([index + NOISE.random()])


class Helped:
    def __call__(self, index):
        return self.noisy(index)

    def noisy(self, index):
        return torch.tensor([index + NOISE.random() for _ in range(2)])


class SharesItsNoise:
    noise = NOISE

    def __call__(self, index):
        return torch.tensor([index + self.noise.random()])


class Slotted:
    __slots__ = ("noise",)

    def __init__(self):
        self.noise = np.random.default_rng(3)

    __call__ = SharesItsNoise.__call__


UTILITIES = types.ModuleType("utilities")
UTILITIES.noisy = module_noise


def vector(index):
    return torch.tensor([index, -index], dtype=torch.float32)


APART = {
    "stacked": (lambda: lambda i: {"x": vector(i), "y": (i, f"row {i}"), "z": np.full(2, i)}, None),
    "padded": (lambda: ragged, padded),
    "padded on the left": (lambda: ragged, lambda rows: padded(rows, "left")),
    "packed": (lambda: ragged, lambda rows: torch.cat([row.ids for row in rows])[None]),
    "mixed": (lambda: vector, mixed),
}
WHOLE = {
    "torch": (lambda: lambda i: i + torch.rand(2), None),
    "numpy": (lambda: lambda i: np.random.rand(2) + i, None),
    "python, in a few rows": (lambda: lambda i: i + (random.random() if i % 11 == 7 else 0.0), None),
    "its own generator": (Noisy, None),
    "a module's generator": (lambda: module_noise, None),
    "a generator in a helper method": (Helped, None),
    "its class's generator": (SharesItsNoise, None),
    "a generator in a slot": (Slotted, None),
    "another module's generator": (lambda: lambda i: UTILITIES.noisy(i), None),
    "objects": (lambda: Opaque, lambda rows: torch.tensor([row.value for row in rows])),
    "dtypes that differ": (lambda: lambda i: torch.tensor(i if i % 9 else i + 0.5), None),
}


def seed(number):
    torch.manual_seed(number), np.random.seed(number), random.seed(number)
    NOISE.bit_generator.state = np.random.default_rng(0).bit_generator.state


def loader_of(case, size=23, **options):
    make, collate = (APART | WHOLE)[case]
    forked = {"multiprocessing_context": "fork"} if options.get("num_workers") else {}
    return DataLoader(Rows(make(), size), collate_fn=collate, **{"batch_size": 6, "shuffle": True} | options | forked)


def plain(batches):
    return tree.map_tensors(lambda t: t.full_tensor() if ol.is_dist(t) else t, batches)


def assert_equal(got, want):
    got, want = tree.flatten(plain(got)), tree.flatten(want)
    assert got[1] == want[1]
    for one, other in zip(got[0], want[0], strict=True):
        assert one.dtype == other.dtype and torch.equal(one, other) if torch.is_tensor(other) else one == other


def epochs(loader, count=2):
    """With a draw between batches, as dropout makes."""
    return [(batch, torch.rand(1)) for _ in range(count) for batch in loader]


def rows_mesh():
    return ol.init_mesh(dp=-1, tp=2 if ol.world_size() == 4 else 1)


class Stream(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return ({"x": vector(number), "name": str(number)} for number in self.numbers)
