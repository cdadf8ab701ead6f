"""`flex_attention` goes straight to the compiler, past `__torch_function__`."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from oarlock._torch.patches.replacing import replace


def before_flex_attention(check: Callable[[Tensor, Tensor, Tensor], None]) -> None:
    """Call `check(query, key, value)` first. It is traced too, where `flex_attention` is compiled."""
    module = importlib.import_module("torch.nn.attention.flex_attention")

    def wrap(validate: Callable[..., None]) -> Callable[..., None]:
        def checked(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> None:
            check(query, key, value)
            validate(query, key, value, *args, **kwargs)

        return checked

    # Whichever comes first in this release, before the compiler meets an attribute of the operands.
    first = "_validate_no_nested_tensors" if hasattr(module, "_validate_no_nested_tensors") else "_validate_sdpa_input"
    replace(module, first, wrap, module.flex_attention)
