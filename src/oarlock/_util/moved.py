"""Let a released version's pickles find the classes and functions that have moved since.

A pickle names each by module and name. For a module that is gone, an import hook serves one that holds only the names
listed here. A class that leaves a module which stays must be importable from it still. `tests/pickles` holds both.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "checkpoint.export": {"checkpoint": "save_pretrained"},
    "checkpoint.index": {"checkpoint": "exists"},
    "checkpoint.meta": {"checkpoint": "materialize"},
    "compat.dialect": {"compat.dtensor.converted_mesh": "TorchMesh"},
    "compat.meshes": {"compat": "DeviceMesh init_device_mesh"},
    "compat.modules": {"compat": "distribute_module local_map loss_parallel parallelize_module visualize_sharding"},
    "compat.styles": {
        "compat": "ParallelStyle ColwiseParallel RowwiseParallel SequenceParallel PrepareModuleInput"
        " PrepareModuleOutput PrepareModuleInputOutput"
    },
    "compat.tensors": {"compat": "DTensor distribute_tensor empty full ones rand randn zeros"},
    "parallel.planner.following": {"parallel.plans.apply": "_PlaceInputs _HandBack=_WriteBack _Enter _Leave"},
    "parallel.planner.plan": {"parallel.plans.plan": "Plan", "parallel.plans.records": "Prediction Site Traffic"},
    "parallel.planner.rehearsal": {"parallel.dry_run.run": "Event Origin"},
    "sparse.logs.columns": {"sparse.logs.text.columns": "Columns"},
    "sparse.logs.parsing": {"sparse": "hash_ids"},
    "sparse.logs.slots": {"sparse.logs.text.slots": "Slots"},
    "sparse.servers": {"sparse": "Servers start_servers"},
    "static.absence": {"static.tracing.missing_ranks": "RollCall"},
    "static.pairing": {"static.passes.pairing": "Agreements"},
    "tensor.extension": {"tensor": "add_rule check_rule"},
    "tensor.random": {"tensor": "exact_rng"},
    "tensor.steering": {"tensor.dispatch.hooks": "Wish=PlacementHint"},
}
"""The stored module, then each module that has its names today. A name that changed is `stored=current`."""


def _resolve(module: str, name: str) -> Any:
    for home, names in _MOVED[module.removeprefix("oarlock.")].items():
        for stored, _, current in (entry.partition("=") for entry in names.split()):
            if stored == name:
                return getattr(importlib.import_module(f"oarlock.{home}"), current or stored)
    raise AttributeError(f"module {module!r} has no attribute {name!r}: it exists only for old pickles to name")


class _Importer:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "oarlock" and rest in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: _resolve(module.__name__, name)


def install() -> None:
    """Last among the finders, so that it costs a successful import nothing."""
    sys.meta_path.append(_Importer())
