"""A module that lives on another RPC worker."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import rpc
from oarlock.errors import UnsupportedError


class RemoteModule(nn.Module):
    """Make a module on another RPC worker, and call it there. One worker calls this.

    Args:
        remote_device: The worker, as "NAME", "NAME/cpu" or "rank:N/cpu".
        module_cls, args, kwargs: The module is `module_cls(*args, **kwargs)`.
    """

    def __init__(
        self, remote_device: str, module_cls: Any, args: tuple | None = None, kwargs: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        worker, _, device = remote_device.partition("/")
        if device not in ("", "cpu"):
            raise UnsupportedError(
                f"RemoteModule: the device is {device!r}. Use 'cpu', and have the module move itself to ol.device()."
            )
        self.on, self.device = int(worker.removeprefix("rank:")) if worker.startswith("rank:") else worker, "cpu"
        self.module_rref = rpc.rpc_sync(self.on, _make, (module_cls, args or (), kwargs or {}))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module_rref.rpc_sync().forward(*args, **kwargs)

    def forward_async(self, *args: Any, **kwargs: Any) -> torch.futures.Future:
        """Start a call on the worker, and return the future of its result."""
        return self.module_rref.rpc_async().forward(*args, **kwargs)

    def remote_parameters(self, recurse: bool = True) -> list[rpc.RRef]:
        """RRefs to its parameters, with `recurse` its submodules' too, for a DistributedOptimizer."""
        return rpc.rpc_sync(self.on, _parameters, (self.module_rref, recurse))

    def get_module_rref(self) -> rpc.RRef:
        """The RRef to the module itself."""
        return self.module_rref

    def train(self, mode: bool = True) -> Any:
        self.module_rref.remote().train(mode).rpc_sync().extra_repr()  # waits, and leaves the module where it is
        return super().train(mode)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        raise ValueError("a RemoteModule's parameters are on another worker. Use remote_parameters().")


def _make(module_cls: Any, args: tuple, kwargs: dict[str, Any]) -> rpc.RRef:
    module = module_cls(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise ValueError(f"RemoteModule: module_cls made a {type(module).__name__}. It must make an nn.Module.")
    return rpc.RRef(module)


def _parameters(module: rpc.RRef, recurse: bool) -> list[rpc.RRef[Tensor]]:
    return [rpc.RRef(parameter) for parameter in module.local_value().parameters(recurse)]
