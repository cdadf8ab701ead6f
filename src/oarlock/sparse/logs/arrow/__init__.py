"""Parquet files and Arrow's columns. The modules here import pyarrow, which is optional, so import them late."""

import importlib.util


def is_installed() -> bool:
    return importlib.util.find_spec("pyarrow") is not None
