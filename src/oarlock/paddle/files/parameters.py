"""Read `.pdiparams`: nameless tensors, back to back, in the order of the program's sorted names."""

import math
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import torch
from google.protobuf.message import DecodeError

from oarlock.paddle.description import DTYPES, MAX_RANK, PaddleFileError, Variable, shown
from oarlock.paddle.files.schema import TensorDesc

_MAX_HEADER = 256
_MAX_LOD_LEVELS = 8


class _Records:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, os.fstat(file.fileno()).st_size

    @property
    def left(self) -> int:
        return self.size - self.file.tell()

    def need(self, count: int, variable: Variable) -> int:
        if count > self.left:
            raise PaddleFileError(
                f"it is truncated, or belongs to another program: {shown(variable.name)} needs {count} more bytes,"
                f" and {self.left} are left"
            )
        return count

    def number(self, code: str, variable: Variable) -> int:
        return struct.unpack(f"<{code}", self.file.read(self.need(struct.calcsize(code), variable)))[0]

    def version(self, variable: Variable) -> None:
        if version := self.number("I", variable):
            raise PaddleFileError(
                f"the record of {shown(variable.name)} has version {version}, and oarlock reads version 0."
                " It is newer, damaged, or not a Paddle parameter file"
            )

    def header(self, variable: Variable) -> Variable:
        self.version(variable)
        damaged = PaddleFileError(f"the header of {shown(variable.name)} is damaged")
        if (levels := self.number("Q", variable)) > _MAX_LOD_LEVELS:
            raise damaged
        for _ in range(levels):
            self.file.seek(self.need(self.number("Q", variable), variable), os.SEEK_CUR)
        self.version(variable)
        if (length := self.need(self.number("I", variable), variable)) > _MAX_HEADER:
            raise damaged
        try:
            message = TensorDesc.FromString(self.file.read(length))
        except DecodeError:
            raise damaged from None
        sizes = message.dims
        if len(sizes) > MAX_RANK or min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) >= 1 << 62:
            raise damaged
        return Variable(variable.name, DTYPES.get(message.data_type), tuple(sizes))

    def tensor(self, variable: Variable, skip_data: bool) -> torch.Tensor:
        found = self.header(variable)
        # Paddle stores a recurrent layer's scratch space with another dtype than it declares.
        scratch = "dropout_state" in variable.name and variable.dtype == torch.uint8
        if found.dtype is None or not (scratch or fits(variable, found.dtype, found.shape)):
            raise PaddleFileError(f"it belongs to another program: it holds {found} where the program has {variable}")
        count = self.need(math.prod(found.shape) * found.dtype.itemsize, variable)
        shape, dtype = ((0,), torch.uint8) if scratch else (found.shape, found.dtype)
        tensor = torch.empty(shape, dtype=dtype, device="meta" if skip_data else "cpu")
        if skip_data or not tensor.numel():
            self.file.seek(count, os.SEEK_CUR)
        elif self.file.readinto(tensor.view(-1).view(torch.uint8).numpy()) != count:  # type: ignore[attr-defined]
            raise PaddleFileError("it was truncated while being read")
        return tensor


def fits(variable: Variable, dtype: torch.dtype, shape: Sequence[int]) -> bool:
    return (
        dtype == variable.dtype
        and len(shape) == len(variable.shape)
        and all(declared in (size, -1) for declared, size in zip(variable.shape, shape, strict=True))
    )


def read_parameters(path: Path, variables: Sequence[Variable], skip_data: bool = False) -> dict[str, torch.Tensor]:
    """With `skip_data`, only check the file, and return tensors on the meta device."""
    try:
        with path.open("rb") as file:
            records = _Records(file)
            if variables and not records.size:
                raise PaddleFileError("the file is empty")
            tensors = {variable.name: records.tensor(variable, skip_data) for variable in variables}
            if records.left:
                raise PaddleFileError(
                    f"it belongs to another program: {records.left} bytes are left after all {len(tensors)} tensors"
                )
            return tensors
    except PaddleFileError as error:
        raise PaddleFileError(f"{path}: {error}.") from None
    except OSError as error:
        raise PaddleFileError(f"{path}: {error.strerror}.") from None
