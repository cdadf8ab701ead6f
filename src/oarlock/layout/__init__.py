"""Where a tensor's data lives on a mesh, and the cheapest way to reshard it. Pure: nothing here communicates."""

from oarlock.layout.attr import DistAttr
from oarlock.layout.layout import Layout, Placements
from oarlock.layout.mesh import Mesh
from oarlock.layout.placements import FANNED, REPLICATE, SUM, Fanned, Partial, Placement, Replicate, Shard
from oarlock.layout.routes import Route, Step, find_route

__all__ = [
    "FANNED",
    "REPLICATE",
    "SUM",
    "DistAttr",
    "Fanned",
    "Layout",
    "Mesh",
    "Partial",
    "Placement",
    "Placements",
    "Replicate",
    "Route",
    "Shard",
    "Step",
    "find_route",
]
