"""Changes in place reach views, other names and gradients."""

import numpy as np
import torch

x = torch.tensor([1.0, 2.0])
w = torch.tensor([1.0, 2.0], requires_grad=True)
for step in range(4):
    h = x * w
    h += 1
    h *= w
    total = torch.tensor(0.0)
    total += (h * h).sum()
    total.backward()
    print(w.grad, total.item())
    w.grad.data /= 1024
    w.data -= w.grad.data
    w.grad = [None, torch.ones(2), w.grad, None][step]
print(w, w.grad)
(w * w).sum().backward()
w.grad /= 2
w.data = w.data * 2
print(w, w.grad)

masked = w * 1
masked += torch.tensor([float("-inf"), 0.0])
masked += 1
print(masked.detach())

grid = torch.zeros(2, 3)
same = grid.detach()
grid[:, 1] += 2
grid.t()[0].fill_(7)
grid.view(-1)[5] += 1
for row in grid:
    row *= 2
print(same, f"{grid[0, 0]:.1f}", grid.size(), grid.shape == (2, 3))

array = np.arange(3, dtype=np.float32)
torch.from_numpy(array).add_(1)
print(array)
