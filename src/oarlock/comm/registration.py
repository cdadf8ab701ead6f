"""Make "oarlock" a backend of torch.distributed. Every `import torch` runs this, so the backend loads on first use."""

from typing import Any

from oarlock._torch import empty_buffers, meta_history
from oarlock._torch.backends import register_oarlock


def register() -> None:
    register_oarlock(_create)
    empty_buffers.watch()
    meta_history.watch()


def _create(options: Any, _: Any) -> Any:
    from oarlock.comm.process_group import create

    return create(options)
