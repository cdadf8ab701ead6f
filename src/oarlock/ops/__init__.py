"""The operators that oarlock adds to torch, declared in ops.yaml. Other packages bind their implementations."""

from importlib import resources

from oarlock.ops.declaration import Declaration, RegistryError
from oarlock.ops.library import Registry
from oarlock.ops.loader import load

registry = Registry(load(resources.files(__name__).joinpath("ops.yaml").read_text(encoding="utf-8")))

__all__ = ["Declaration", "RegistryError", "registry"]
