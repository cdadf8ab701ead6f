"""Hugging Face's safetensors files as a source for a load: one file, or several with an index."""

import contextlib
import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors
from torch import Tensor, nn

from oarlock.checkpoint.format import commit, index, regions
from oarlock.checkpoint.format.index import Index
from oarlock.checkpoint.format.reader import Piece, StoredTensor
from oarlock.checkpoint.format.safetensors_io import CODES, checksum
from oarlock.checkpoint.format.values import Keys, Node, encode, refuse
from oarlock.checkpoint.hf import keys
from oarlock.checkpoint.load_plan import require_keys
from oarlock.checkpoint.state import adapters, generation, stateful
from oarlock.checkpoint.state.owners import Owners
from oarlock.errors import CheckpointError

WEIGHTS, DIFFUSERS_WEIGHTS = "model.safetensors", "diffusion_pytorch_model.safetensors"
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".distcp")


def place_for(state: Any, path: Path) -> Path:
    """Peft saves each adapter but the default one in a subfolder of its name."""
    (model,) = state.values() if isinstance(state, Mapping) and len(state) == 1 else [state]
    name = model.active_adapter if adapters.is_peft_model(model) else None
    is_there = isinstance(name, str) and (path / name / ADAPTER_WEIGHTS).is_file()
    return path / str(name) if is_there and not any(path.glob(f"{WEIGHTS}*")) else path


class SafetensorsFiles:
    """The tensors that the files at `path` hold, from their headers alone."""

    def __init__(self, path: Path) -> None:
        self.path = _entry(path)
        self.tensors: dict[str, StoredTensor] = {}
        self._notes: dict[str, str] = {}
        if self.path.suffix == ".json":
            for file, names in _listed(self.path).items():
                held = self._read(file)
                require_keys(names, list(held), (), file)
                self.tensors |= {name: held[name] for name in names}
        else:
            self.tensors = self._read(self.path)
        # `save_model` of safetensors, like our export, notes each name that it left out as tied to another.
        self.tensors = {n: self.tensors[to] for n, to in self._notes.items() if to in self.tensors} | self.tensors
        self.checksum = checksum(repr([(n, t.dtype, t.shape) for n, t in self.tensors.items()]).encode())

    def _read(self, path: Path) -> dict[str, StoredTensor]:
        try:
            with safetensors.safe_open(path, "numpy"), open(path, "rb") as file:  # the library validates the header
                size = int.from_bytes(file.read(8), "little")
                fields = json.loads(file.read(size))
        except safetensors.SafetensorError as error:
            raise CheckpointError(
                f"{path} is truncated, damaged or no safetensors file ({error}). Download it again."
            ) from None
        self._notes |= fields.pop("__metadata__", None) or {}
        tensors = {}
        for name, metadata in fields.items():
            shape, (start, end) = tuple(metadata["shape"]), metadata["data_offsets"]
            if (dtype := _DTYPES.get(metadata["dtype"])) is None or end - start != math.prod(shape) * dtype.itemsize:
                raise CheckpointError(f"{path} holds {name} as {metadata['dtype']}, which is not supported.")
            tensors[name] = StoredTensor(dtype, shape, [Piece(path, 8 + size + start, regions.whole(shape))])
        return tensors

    def part_of(self, state: Any, held: contextlib.ExitStack) -> Any:
        """Of a model with adapters, files hold either an adapter or the rest. This is that part, until `held` ends."""
        if isinstance(state, Mapping) and len(state) == 1 and any(map(adapters.has_adapters, state.values())):
            return {key: self.part_of(model, held) for key, model in state.items()}
        if not adapters.has_adapters(state) or state.state_dict().keys() <= self.tensors.keys():
            return state
        if self.path.name == ADAPTER_WEIGHTS:
            return adapters.tensors_for(state, self.tensors)
        return held.enter_context(adapters.set_aside(state))

    def index_for(self, state: Any, owners: Owners) -> Index:
        """These files as if they were a checkpoint of `state`, under its own names."""
        tensors: list[StoredTensor] = []
        settings: generation.Settings = {}

        def node_for(own: Any, at: Keys) -> Node:
            if isinstance(own, Mapping) and len(own) == 1:
                ((key, inner),) = own.items()
                if isinstance(inner, nn.Module | Mapping):  # as in {"model": model}
                    return {"dict": [[encode(key, (), refuse), node_for(inner, (*at, key))]]}
            flat = own.state_dict() if isinstance(own, nn.Module) else own
            if not isinstance(flat, Mapping) or not all(isinstance(value, Tensor) for value in flat.values()):
                raise CheckpointError(f"{self.path} holds one model's weights. Give the model, or its state_dict().")
            owner = functools.cache(lambda: own if isinstance(own, nn.Module) else owners.module(flat))
            found = keys.resolve(flat, self.tensors, owner, self.path)
            keys.check_unused(flat, found, self.tensors, self.path, own if isinstance(own, nn.Module) else None)
            if stateful.has_transformers() and (module := owner()) is not None:
                models = dict(generation.generators(module, at))
                if len(models) == 1:
                    settings.update({name: self._generation_fields(model) for name, model in models.items()})
            tensors.extend(found.values())
            return {"dict": [[name, {"tensor": number}] for number, name in enumerate(found)]}

        return Index(self.path, self.checksum, 1, node_for(state, ()), tensors, generation=settings)

    def _generation_fields(self, model: Any) -> dict[str, Any]:
        if (file := self.path.with_name(GENERATION_CONFIG)).is_file():
            return index.read_json(file)
        # Older models have them in their configuration, from which `transformers` drops them.
        fields = index.read_json(file).items() if (file := self.path.with_name(CONFIG)).is_file() else ()
        known = vars(model.generation_config).keys() - vars(model.config).keys()
        return {key: value for key, value in fields if key in known and value is not None}


def _entry(path: Path) -> Path:
    """The one file to start from."""
    if not path.exists():
        raise CheckpointError(
            f"{path} does not exist. Give the folder of a save, or safetensors files. "
            "For a model on the hub, give what huggingface_hub.snapshot_download returns."
        )
    if not path.is_dir():
        if path.suffix in _PICKLES or not path.is_file():
            raise CheckpointError(f"{path} is no safetensors file. Pickles are not read, since they can run code.")
        if index.SHARD.fullmatch(path.name) or index.TABLE_PART.fullmatch(path.name):
            raise CheckpointError(f"{path} is one shard of a checkpoint. Give its folder.")
        return path
    for pattern in (WEIGHTS, f"{WEIGHTS}.index.json", "*.safetensors.index.json", "*.safetensors"):
        found = sorted(file for file in path.glob(pattern) if not file.name.startswith(".") and file.is_file())
        if pattern.startswith("*") and commit.shards_in(path):
            break
        if len(found) > 1:
            raise CheckpointError(f"{path} has {[file.name for file in found[:4]]}, and no index. Give one file.")
        if found:
            return found[0]
    pickles = " Pickles are not read, since they can run code." * any(f.suffix in _PICKLES for f in path.iterdir())
    raise CheckpointError(f"{path / index.INDEX} is missing, and so is {WEIGHTS}: no save was finished there.{pickles}")


def _listed(path: Path) -> dict[Path, list[str]]:
    names = index.read_json(path).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(file, str) for file in names.values()):
        raise CheckpointError(f"{path} is no index of safetensors files: it has no weight_map of file names.")
    files: dict[Path, list[str]] = {}
    for name, file in names.items():
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts or "\0" in file:
            raise CheckpointError(f"{path} names {file!r}, which is outside its folder.")
        files.setdefault(path.parent / file, []).append(name)
    for file in files:
        index.require_inside(path, file)
    return files
