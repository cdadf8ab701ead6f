"""Write a sharded model as a folder that `from_pretrained` opens, gathering one tensor at a time."""

import contextlib
import copy
import functools
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import comm
from oarlock.checkpoint.coordinator import Team
from oarlock.checkpoint.format import commit as folders
from oarlock.checkpoint.format import safetensors_io
from oarlock.checkpoint.format.safetensors_io import Writer, bytes_of
from oarlock.checkpoint.hf import keys
from oarlock.checkpoint.hf.read import WEIGHTS
from oarlock.checkpoint.state import shards
from oarlock.errors import CheckpointError
from oarlock.layout import Layout, Mesh
from oarlock.tensor import DistTensor
from oarlock.tensor.resharding.cross_mesh import CrossMesh

_STAGE = ".oarlock-export"


def save_pretrained(model: nn.Module | Mapping[str, Tensor], path: str | os.PathLike, *, group: Any = None) -> None:
    """Write the weights to `path/model.safetensors`, with the configuration if it is a `transformers` model.

    Every rank of `group`, by default all, must call it. The first writes, and holds one whole tensor at a time.
    """
    team = Team("save_pretrained", group)
    folder = team.require_one_folder(path)
    tensors: dict[str, Tensor] = {}
    ties: dict[str, str] = {}
    lists = team.step(lambda: _collect(model, tensors, ties, team))
    for rank, theirs in zip(team.ranks, lists, strict=True):
        if different := sorted(set(theirs) ^ set(lists[0])):
            raise CheckpointError(
                f"{team.name}: ranks {team.ranks[0]} and {rank} disagree about {different[0]}. Give all the same model."
            )
    head, order = safetensors_io.header(
        {name: (tensors[name].dtype, tensors[name].shape) for name in sorted(tensors)}, ties
    )
    with contextlib.ExitStack() as held:
        export, differing = _Export(folder, held), []
        team.on_first(lambda: export.start(head))
        for name in order:
            held_by = team.step(functools.partial(export.add, tensors[name], team))
            if len({tuple(piece) for piece in held_by if piece}) > len({piece[0] for piece in held_by if piece}):
                differing.append(name)
        if differing:
            message = f"{team.name}: {differing[0]} differs between ranks, and rank {team.ranks[0]}'s is written."
            warnings.warn(message, stacklevel=2)
        team.on_first(lambda: export.commit(model))


def _collect(model: Any, tensors: dict[str, Tensor], ties: dict[str, str], team: Team) -> list[str]:
    state = model.state_dict() if isinstance(model, nn.Module) else model
    if not isinstance(state, Mapping):
        raise CheckpointError(f"got a {type(model).__name__}. Give a model or its state_dict(), and then the folder.")
    # `from_pretrained` ties these to the others, and so looks for the others.
    followers = getattr(model, "all_tied_weights_keys", {})
    first: dict[tuple, str] = {}
    for name in sorted(state, key=lambda name: name in followers):
        if not isinstance(name, str) or not isinstance(state[name], Tensor):
            raise CheckpointError(f"{name} is no tensor, and safetensors holds nothing else. Use ol.save_state_dict.")
        tensor = shards.ours(state[name], name)
        if shards.is_meta(tensor) or tensor.dtype not in safetensors_io.CODES:
            raise CheckpointError(f"{name} is {tensor.dtype} on {tensor.device}, which safetensors cannot hold.")
        if isinstance(tensor, DistTensor) and not set(tensor._spec.layout.mesh.ranks) <= set(team.ranks):
            raise CheckpointError(f"{name} is partly on ranks outside the group. Give a group that holds its mesh.")
        leader = first.setdefault(shards.identity(tensor), name)
        if leader != name and (name in followers or not keys.is_transformer(model)):
            ties[name] = leader
        else:
            tensors[name] = tensor
    return [f"{name}: {shards.type_text(tensor.dtype, tensor.shape)}" for name, tensor in tensors.items()]


class _Export:
    """Files are made in a hidden folder, and renamed into place when all are whole."""

    def __init__(self, folder: Path, held: contextlib.ExitStack) -> None:
        self._folder, self._stage, self._held = folder, folder / _STAGE, held

    def start(self, head: bytes) -> None:
        with folders.writing_to(self._folder):
            folders.make(self._folder)
            self._held.enter_context(folders.locked(self._folder, writing=True))
            shutil.rmtree(self._stage, ignore_errors=True)
            self._stage.mkdir()
            self._held.callback(shutil.rmtree, self._stage, ignore_errors=True)
            self._writer = self._held.enter_context(Writer(self._stage / WEIGHTS))
            self._writer.write(head)

    @torch.no_grad()
    def add(self, tensor: Tensor, team: Team) -> tuple[str, str] | None:
        """Returns which part this rank holds, and its checksum."""
        tensor = shards.reduced(tensor)
        whole = _on_rank(tensor, team.ranks[0]) if isinstance(tensor, DistTensor) else tensor
        if team.index == 0:
            with folders.writing_to(self._folder / WEIGHTS):
                self._writer.write(bytes_of(whole))
        part = shards.part_of(tensor)
        return None if part is None else (str(part.region), safetensors_io.checksum(bytes_of(part.local)))

    def commit(self, model: Any) -> None:
        with folders.writing_to(self._folder):
            self._writer.sync()
            if keys.is_transformer(model):
                config = copy.deepcopy(model.config)
                config.architectures, config.dtype = [type(model).__name__], model.dtype
                config.save_pretrained(self._stage)
                if model.can_generate():
                    model.generation_config.to_json_file(self._stage / "generation_config.json")
            for file in sorted(self._stage.iterdir(), key=lambda file: file.name == WEIGHTS):
                os.replace(file, self._folder / file.name)
            folders.sync(self._folder)


def _on_rank(tensor: DistTensor, rank: int) -> Tensor:
    layout = tensor._spec.layout
    if layout.mesh.parent is not None and rank not in layout.mesh.ranks:
        return tensor  # another sub-mesh's copy
    alone = Layout.replicated(Mesh([rank]), layout.shape)
    return CrossMesh(layout, alone, comm.rank(), tensor.device)(tensor._local.detach())
