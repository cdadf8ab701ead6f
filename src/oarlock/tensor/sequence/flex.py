"""Refuse `flex_attention`, which only torch's compiler can run, in words that name the way out."""

from torch import Tensor, nn

from oarlock._torch.patches.flex import before_flex_attention
from oarlock.errors import UnsupportedError
from oarlock.tensor.dist_tensor import DistTensor

_CAUSE = "flex_attention has no sharding rule, and torch runs it past DistTensor."


def _require_plain(query: Tensor, key: Tensor, value: Tensor) -> None:
    if isinstance(query, DistTensor) or isinstance(key, DistTensor) or isinstance(value, DistTensor):
        raise UnsupportedError(
            f"{_CAUSE} Use F.scaled_dot_product_attention with a mask (attn_implementation='sdpa' in transformers), "
            "or call it on each rank's own heads or rows, with to_local() and ol.from_local."
        )


def refuse_flex_attention(name: str, model: nn.Module) -> None:
    """A `transformers` model would fail sooner and less clearly, as it builds its block mask."""
    for module in model.modules():
        if getattr(vars(module).get("config"), "_attn_implementation", None) == "flex_attention":
            raise UnsupportedError(
                f"{name}: {_CAUSE} Load the model with attn_implementation='sdpa' or 'eager', or call "
                "model.set_attn_implementation('sdpa')."
            )


before_flex_attention(_require_plain)
