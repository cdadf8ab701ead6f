"""Run, train and shard models saved by Paddle, as PyTorch modules. Paddle itself is never imported."""

from oarlock.paddle.description import FeedError, PaddleFileError
from oarlock.paddle.loading import load
from oarlock.paddle.module import Model

__all__ = ["FeedError", "Model", "PaddleFileError", "load"]
