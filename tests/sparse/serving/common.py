"""A model that makes every kind of lookup, and its batches."""

import os

import torch
from torch import nn

from oarlock import rpc, sparse


def join_rpc():
    rpc.init_rpc(f"w{os.environ['RANK']}")


class Model(nn.Module):
    def __init__(self, table_id=None):
        super().__init__()
        users, items = sparse.Table(4, seed=1, table_id=table_id), sparse.Table(3, sparse.Adam(lr=0.1), seed=2)
        self.users = sparse.Embedding(users, padding_id=0)
        self.recent = sparse.EmbeddingBag(items, "mean", padding_id=0)
        self.tags = sparse.EmbeddingBag(items)
        self.head = nn.Sequential(nn.Linear(4 + 4 + 3 + 3 + 3, 5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, users, recent, tags, offsets, weights):
        user, friends = self.users([users, recent])
        tagged, again = self.tags([tags, recent], [offsets, None], [weights, None])
        return self.head(torch.cat([user, friends.sum(1), self.recent(recent), tagged, again], dim=1))


def batch(size, seed=0, ids=30, longest=3):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(longest + 1, (size,), generator=generator)
    users, recent, tags = (
        torch.randint(ids, shape, generator=generator) for shape in [(size,), (size, 3), (int(lengths.sum()),)]
    )
    return users, recent, tags, lengths.cumsum(0) - lengths, torch.rand(len(tags), generator=generator)


def train(model, seeds=range(3), device="cpu"):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    for seed in seeds:
        optimizer.zero_grad()
        (model(*(x.to(device) for x in batch(8, seed))) - 1).square().sum().backward()
        optimizer.step()
    return model.eval()


def exported(model, device="cpu", **options):
    size, tags = torch.export.Dim("batch"), torch.export.Dim("tags")
    shapes = [{0: size}, {0: size}, {0: tags}, {0: size}, {0: tags}]
    return torch.export.export(model, tuple(x.to(device) for x in batch(6)), dynamic_shapes=shapes, **options)
