"""What Paddle lacks, or does differently, for code that `oarlock convert` brought over from PyTorch.

This copy is yours to edit. It needs only Paddle and NumPy. Importing it sets RANK and WORLD_SIZE from Paddle's
variables, and gives tensors PyTorch's operators and methods in all code but Paddle's own.
"""

from . import dtensor, launch, methods
from .tensors import *  # noqa: F403

launch.export_ranks()
methods.install()
dtensor.install()
