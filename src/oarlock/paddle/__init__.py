"""Run, train and shard models saved by Paddle, as PyTorch modules. Paddle itself is never imported."""

from typing import TYPE_CHECKING

from oarlock._util.lazy import LazyExports
from oarlock.paddle.description import FeedError, PaddleFileError
from oarlock.paddle.loading import load
from oarlock.paddle.module import Model

if TYPE_CHECKING:
    from oarlock.paddle.table_import import load_table

__all__ = ["FeedError", "Model", "PaddleFileError", "load", "load_table"]

# A model without a table should not wait for numba to load.
_lazy = LazyExports(__name__, {".table_import": "load_table"})
__getattr__, __dir__ = _lazy.resolve, _lazy.listing
