"""Refuse to save a kept `state_dict()` whose parameters have gone on with training, while its tables' rows have not."""

from typing import Any

from torch import Tensor

from oarlock import _torch
from oarlock.checkpoint.state import shards, table_entries
from oarlock.errors import CheckpointError


class Ages:
    """The names of a state's first outdated table, and of its first tensor that follows the model."""

    def __init__(self) -> None:
        self._old = self._live = ""

    def note(self, value: Any, name: str) -> None:
        """Call this before making a view of the value, which would count as another user of its memory."""
        if table_entries.is_entry(value):
            if not self._old and value.state.is_outdated():
                self._old = table_entries.table_name(value, name)
        elif isinstance(value, Tensor) and not self._live and _is_live(value):
            self._live = name

    def require_same(self) -> None:
        if self._old and self._live:
            raise CheckpointError(
                f"{self._old} has changed since state_dict() was called, so its rows are older than "
                f"{self._live}, which follows the model. Give the module, or call state_dict() for each save. "
                "To keep an earlier state, take copy.deepcopy(model.state_dict())."
            )


def _is_live(tensor: Tensor) -> bool:
    """Whether it may be a parameter, or share or have shared one's memory. False only for a plain copy."""
    if type(tensor) is not Tensor or not shards.is_dense(tensor):
        return True
    # A model that is dropped or moved leaves the dict alone with the memory. But a copy is written at most once.
    return _torch.tensors.has_other_users(tensor) or _torch.tensors.version(tensor) > 1
