"""Write a sharded model as a folder that `from_pretrained` opens, gathering one tensor at a time."""

import contextlib
import copy
import functools
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import comm
from oarlock._util import files
from oarlock.checkpoint.coordinator import Coordinator
from oarlock.checkpoint.format import commit, safetensors_io
from oarlock.checkpoint.format.safetensors_io import Writer, bytes_of
from oarlock.checkpoint.hf.read import GENERATION_CONFIG, WEIGHTS
from oarlock.checkpoint.state import shards, stateful
from oarlock.errors import CheckpointError
from oarlock.layout import Layout, Mesh
from oarlock.tensor import DistTensor
from oarlock.tensor.local import layout_of, reduced, shard_of
from oarlock.tensor.resharding.cross_mesh import CrossMesh


def save_pretrained(model: nn.Module | Mapping[str, Tensor], path: str | os.PathLike, *, group: Any = None) -> None:
    """Export a sharded model as `model.safetensors`, with its configuration if it is a `transformers` model.

    Every rank of `group` must call it. The first writes, and holds one unsharded tensor at a time.

    Args:
        model: A module, or its `state_dict()`.
        path: The folder. It is made if it is missing.
        group: The ranks that hold the model, by default all.

    Raises:
        CheckpointError: On every rank, if their weights differ, safetensors cannot hold a value, or a write fails.

    Example:
        >>> model, copy = ol.shard_layer(nn.Linear(2, 2), ol.init_mesh(dp=2)), nn.Linear(2, 2)
        >>> ol.save_pretrained(model, "exported")
        >>> ol.load_state_dict(copy, "exported")
        >>> torch.equal(copy.weight, model.weight.full_tensor())
        True
    """
    coordinator = Coordinator("save_pretrained", group)
    folder = coordinator.require_one_folder(path)
    tensors: dict[str, Tensor] = {}
    ties: dict[str, str] = {}
    lists = coordinator.step(lambda: _collect(model, tensors, ties, coordinator))
    for rank, theirs in zip(coordinator.ranks, lists, strict=True):
        if different := sorted(set(theirs) ^ set(lists[0])):
            raise CheckpointError(
                f"{coordinator.name}: ranks {coordinator.ranks[0]} and {rank} disagree about {different[0]}. "
                "Give all the same model."
            )
    coordinator.require_agreement(tensors)
    head, order = safetensors_io.header(
        {name: (tensors[name].dtype, tensors[name].shape) for name in sorted(tensors)}, ties
    )
    with contextlib.ExitStack() as held:
        export = _Export(folder, held)
        coordinator.on_first(lambda: export.start(head))
        for name in order:
            held_by = coordinator.step(functools.partial(export.add, tensors[name], coordinator))
            if len({tuple(piece) for piece in held_by if piece}) > len({piece[0] for piece in held_by if piece}):
                raise CheckpointError(
                    f"{coordinator.name}: {name} differs between ranks, and the file holds one value. Broadcast the "
                    "one that you want, or give a group of one rank. ol.save_state_dict keeps every rank's."
                )
        coordinator.on_first(lambda: export.commit(model))


def _collect(model: Any, tensors: dict[str, Tensor], ties: dict[str, str], coordinator: Coordinator) -> list[str]:
    state = model.state_dict() if isinstance(model, nn.Module) else model
    if not isinstance(state, Mapping):
        raise CheckpointError(f"got a {type(model).__name__}. Give a model or its state_dict(), and then the folder.")
    # `from_pretrained` ties these to the others, and so looks for the others.
    followers = getattr(model, "all_tied_weights_keys", {})
    first: dict[tuple, str] = {}
    for name in sorted(state, key=lambda name: name in followers):
        if not isinstance(name, str) or not isinstance(state[name], Tensor):
            raise CheckpointError(f"{name} is no tensor, and safetensors holds nothing else. Use ol.save_state_dict.")
        tensor = shards.normalized(state[name], name)
        if shards.is_meta(tensor) or tensor.dtype not in safetensors_io.CODES:
            raise CheckpointError(f"{name} is {tensor.dtype} on {tensor.device}, which safetensors cannot hold.")
        if isinstance(tensor, DistTensor) and not set(layout_of(tensor).mesh.ranks) <= set(coordinator.ranks):
            raise CheckpointError(f"{name} is partly on ranks outside the group. Give a group that holds its mesh.")
        leader = first.setdefault(shards.identity(tensor), name)
        if leader != name and (name in followers or not stateful.is_transformer(model)):
            ties[name] = leader
        else:
            tensors[name] = tensor
    return [f"{name}: {shards.type_text(tensor.dtype, tensor.shape)}" for name, tensor in tensors.items()]


class _Export:
    """Each file is written under a temporary name. When all are complete they are renamed, the weights last."""

    def __init__(self, folder: Path, held: contextlib.ExitStack) -> None:
        self._folder, self._held = folder, held

    def start(self, head: bytes) -> None:
        with commit.writing_to(self._folder):
            commit.make(self._folder)
            self._held.enter_context(files.locked(self._folder))
            self._drafts = self._held.enter_context(contextlib.ExitStack())
            self._writer = self._drafts.enter_context(Writer(self._draft(WEIGHTS)))
            self._writer.write(head)

    def _draft(self, name: str) -> Path:
        files.remove_drafts(self._folder / name)
        return self._drafts.enter_context(files.replacing(self._folder / name))

    @torch.no_grad()
    def add(self, tensor: Tensor, coordinator: Coordinator) -> tuple[str, str] | None:
        """Returns which part this rank holds, and its checksum."""
        tensor = reduced(tensor)
        whole = _on_rank(tensor, coordinator.ranks[0]) if isinstance(tensor, DistTensor) else tensor
        if coordinator.index == 0:
            with commit.writing_to(self._folder / WEIGHTS):
                self._writer.write(bytes_of(whole))
        part = shards.local_shard(tensor)
        return None if part is None else (str(part.region), safetensors_io.checksum(bytes_of(part.local)))

    def commit(self, model: Any) -> None:
        with commit.writing_to(self._folder), self._drafts:
            self._writer.sync()
            if stateful.is_transformer(model):
                config = copy.deepcopy(model.config)
                config.architectures, config.dtype = [type(model).__name__], model.dtype
                with tempfile.TemporaryDirectory() as scratch:  # a configuration chooses its own files
                    config.save_pretrained(scratch)
                    if model.can_generate():
                        model.generation_config.to_json_file(Path(scratch, GENERATION_CONFIG))
                    for file in Path(scratch).iterdir():
                        shutil.copyfile(file, self._draft(file.name))


def _on_rank(tensor: DistTensor, rank: int) -> Tensor:
    layout = layout_of(tensor)
    if layout.mesh.parent is not None and rank not in layout.mesh.ranks:
        return tensor  # another sub-mesh's copy
    alone = Layout.replicated(Mesh([rank]), layout.shape)
    return CrossMesh(layout, alone, comm.rank(), tensor.device)(shard_of(tensor).detach())
