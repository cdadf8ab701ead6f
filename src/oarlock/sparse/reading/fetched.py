"""A batch's distinct rows. Only they cross to a device, which repeats or pools them itself."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock import _torch
from oarlock.sparse.engine.batch import Keys, take


class Fetched(NamedTuple):
    """`places` is `keys.inverse`, on the device of the rows."""

    keys: Keys
    rows: Tensor
    places: Tensor

    @staticmethod
    def of(keys: Keys, rows: np.ndarray, device: torch.device) -> "Fetched":
        return Fetched(keys, upload(rows, device), upload(keys.inverse, device))

    def padded(self) -> tuple[Tensor, Tensor]:
        """The places and rows, with a first row of zeros for padding."""
        return self.places + 1, F.pad(self.rows, (0, 0, 1, 0))

    def expanded(self) -> Tensor:
        """A row for each id of the batch."""
        if self.rows.is_cpu:
            return torch.from_numpy(take(self.rows.numpy(), self.keys.inverse, self.rows.shape[1]))
        return F.embedding(*self.padded())


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    return _torch.devices.upload(torch.from_numpy(values), device)
