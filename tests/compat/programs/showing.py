"""Print values in a way that tells tensors' layouts apart."""

import torch


def text(value):
    if hasattr(value, "to_local"):
        return f"{value.placements} local {text(value.to_local())} whole {text(value.full_tensor())}"
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)} {(value.detach().to_dense() * 1).flatten().tolist()}"
    if isinstance(value, dict):
        return text(list(value.items()))
    return f"[{', '.join(map(text, value))}]" if isinstance(value, list | tuple) else str(value)


def show(label, *values):
    print(label, text(values))
