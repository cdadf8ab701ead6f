"""Plan a transformer block for four ranks in one plain process, with no weights, and write the report as a page.

python examples/plan.py report.html
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock as ol


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.down(F.gelu(self.up(x)))
        return x.square().mean()


if __name__ == "__main__":
    with torch.device("meta"):
        model, x = Block(width=1024, heads=16), torch.empty(32, 256, 1024)
    mesh = ol.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "tp"])
    plan = ol.plan(model, mesh, (x,), memory=300 * 2**20, pin={"out.weight": {"tp": ol.Shard(1)}})
    report = ol.explain(model, (x,), plan=plan)
    print(plan, report, sep="\n\n")
    if len(sys.argv) > 1:
        report.to_html(sys.argv[1])
