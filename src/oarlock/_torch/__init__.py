"""Every private name of torch that oarlock uses, and every change that it makes to torch, by topic.

A new release of torch means reading this package and no other. `tests/test_structure.py` holds that.
"""

from oarlock._torch import autograd, compiler, dispatch, distributed, dtensor, modules, optim, patches, tensors, tree

__all__ = [
    "autograd",
    "compiler",
    "dispatch",
    "distributed",
    "dtensor",
    "modules",
    "optim",
    "patches",
    "tensors",
    "tree",
]
