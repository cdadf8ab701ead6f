"""Add a backend to torch.distributed. Every `import torch` runs this, so it loads nothing else."""

from collections.abc import Callable
from typing import Any


class _Plugins(dict):
    """Torch's table of plugins, in which ours is found but not listed.

    For a backend such as "cpu:gloo", torch takes any listed plugin as a sign that Gloo is not the default, and leaves
    the group without one. Merely installing oarlock must not change such a program.
    """

    def keys(self) -> Any:
        return dict.fromkeys(name for name in self if name != "OARLOCK").keys()


def register_oarlock(create: Callable[[Any, Any], Any]) -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("oarlock", create, extended_api=True, devices=["cpu", "cuda"])
        if type(getattr(dist.Backend, "_plugins", None)) is dict:
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
