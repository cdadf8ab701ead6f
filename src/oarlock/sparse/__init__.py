"""Embedding tables that grow as ids arrive, in one process or on servers, and readers for click logs."""

from typing import TYPE_CHECKING

from oarlock._util.lazy import LazyExports
from oarlock.sparse.accessor import CtrAccessor
from oarlock.sparse.errors import ClickLogError, ServerError, TableError, TableFileError
from oarlock.sparse.logs import Batch, Batches, ClickLog, WeightedBatch, hash_ids
from oarlock.sparse.modules import Embedding, EmbeddingBag, EmbeddingBagCollection
from oarlock.sparse.operators import pull_sparse_v2, variables
from oarlock.sparse.optimizers import SGD, Adagrad, Adam, Ftrl, RowwiseAdagrad
from oarlock.sparse.pending import accumulate
from oarlock.sparse.serving.exporting import export_weights
from oarlock.sparse.serving.weights import ServedTable, Weights, open_weights
from oarlock.sparse.table import Table

if TYPE_CHECKING:
    from oarlock.sparse.ps.cluster import Servers, start_servers

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Batch",
    "Batches",
    "ClickLog",
    "ClickLogError",
    "CtrAccessor",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Ftrl",
    "RowwiseAdagrad",
    "ServedTable",
    "ServerError",
    "Servers",
    "Table",
    "TableError",
    "TableFileError",
    "WeightedBatch",
    "Weights",
    "accumulate",
    "export_weights",
    "hash_ids",
    "open_weights",
    "pull_sparse_v2",
    "start_servers",
    "variables",
]

# These load RPC, which a table in one process does not need.
_lazy = LazyExports(__name__, {".ps.cluster": "Servers start_servers"})
__getattr__, __dir__ = _lazy.resolve, _lazy.listing
