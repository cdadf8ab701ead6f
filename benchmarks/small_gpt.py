"""The small GPT that the training benchmarks share, and three ways to split it over two ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock as ol

VOCABULARY, WIDTH, HEAD, BATCH, LENGTH = 256, 128, 32, 4, 64
COLUMNS, ROWS = ("query", "key", "value", "up"), ("out", "down")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        h = self.attention_norm(x)
        batch, length, _ = x.shape
        q, k, v = (f(h).view(batch, length, -1, HEAD).transpose(1, 2) for f in (self.query, self.key, self.value))
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(h.transpose(1, 2).reshape(batch, length, -1))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, layers: int = 4) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        return F.cross_entropy(self.head(self.norm(self.blocks(x))).flatten(0, 1), targets.flatten())


def batch() -> tuple[Tensor, Tensor]:
    ids = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(1))
    return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()


def training_step(model: nn.Module, *inputs: Tensor, fused: bool = True) -> Callable[[], Tensor]:
    # DTensor's fused step refuses plain parameters in the same list, so every peer gets a group for each type.
    kinds = dict.fromkeys(map(type, model.parameters()))
    groups = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, fused=fused or None)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = model(*inputs)
        loss.backward()
        optimizer.step()
        return loss

    return step


def split_by_oarlock(model: GPT) -> GPT:
    plan = {f"*.{name}.*": [ol.Shard(0)] for name in COLUMNS} | {f"*.{name}.weight": [ol.Shard(1)] for name in ROWS}
    return ol.shard_layer(model, ol.init_mesh(tp=-1), plan)


def split_by_dtensor(model: GPT, group: Any = None) -> nn.Module:
    """Needs `torch.distributed.init_process_group`."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan: dict[str, Any] = {f"blocks.*.{name}": ColwiseParallel() for name in COLUMNS}
    plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ROWS}
    group = group or dist.group.WORLD
    # Meshes of the same ranks and names are equal to DTensor's caches, which would use one group for both.
    return parallelize_module(model, dist.DeviceMesh.from_group(group, "cpu", mesh_dim_names=(group.name(),)), plan)


def _summed(tensor: Tensor) -> Tensor:
    total = tensor.clone()
    ol.all_reduce(total)
    return total


class _SumInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: _summed(grad))


class _SumInForward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: _summed(x))
    backward = staticmethod(lambda ctx, grad: grad)


class _RowLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return _SumInForward.apply(F.linear(x, self.weight)) + self.bias


def split_by_hand(model: GPT) -> GPT:
    """Megatron's layers: plain tensors, and two sums a block in each direction."""

    def own(parameter: Tensor, dim: int) -> nn.Parameter:
        return nn.Parameter(parameter.detach().chunk(ol.world_size(), dim)[ol.rank()].contiguous())

    for block in model.blocks:
        for layer in (getattr(block, name) for name in COLUMNS):
            layer.weight, layer.bias = own(layer.weight, 0), own(layer.bias, 0)
        for layer in (getattr(block, name) for name in ROWS):
            layer.weight, layer.__class__ = own(layer.weight, 1), _RowLinear
        for norm in (block.attention_norm, block.mlp_norm):
            norm.register_forward_hook(lambda module, args, output: _SumInBackward.apply(output))
    return model
