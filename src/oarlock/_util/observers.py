"""Callbacks by which a feature hears of events in the core, without either importing the other."""

from collections.abc import Callable
from typing import Any

on_from_local: list[Callable[[Any, Any], None]] = []
"""Called with a rank's part of a new DistTensor, if that part has a graph, and the group that holds the others."""
