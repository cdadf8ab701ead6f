"""Write a sharded model as a folder that `from_pretrained` opens, gathering a few megabytes at a time."""

import contextlib
import functools
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import comm
from oarlock._torch.deferred import Deferred
from oarlock._util import files
from oarlock._util.progress import progress
from oarlock.checkpoint.coordinator import Coordinator
from oarlock.checkpoint.format import commit, regions, safetensors_io
from oarlock.checkpoint.format.safetensors_io import Writer, bytes_of
from oarlock.checkpoint.hf import gather, libraries
from oarlock.checkpoint.hf.evaluation import Evaluator
from oarlock.checkpoint.hf.read import ADAPTER_CONFIG, WEIGHTS
from oarlock.checkpoint.state import shards
from oarlock.checkpoint.state.ages import Ages
from oarlock.errors import CheckpointError
from oarlock.tensor import DistTensor
from oarlock.tensor.local import layout_of, reduced

_INDEX, _CARD = ".index.json", "README.md"


def save_pretrained(
    model: nn.Module | Mapping[str, Tensor],
    path: str | os.PathLike,
    max_shard_size: int | str = "5GB",
    dtype: torch.dtype | str | None = None,
    *,
    group: Any = None,
) -> None:
    """Export a sharded model as its own `save_pretrained` would in one process.

    A `transformers` model gets the hub's tensor names and its configurations, a peft model writes its adapters, and
    a diffusers model gets its configuration. Any other is written as `model.safetensors`.

    Every rank of `group` must call it. The first writes, and holds at most one unsharded tensor at a time.

    Args:
        model: A module, or its `state_dict()`.
        path: The folder. It is made if it is missing.
        max_shard_size: Bytes, or a size such as "500MB". Larger weights are split over files, with an index.
        dtype: What floating-point tensors are written as. By default each keeps its own. The model is not changed.
        group: The ranks that hold the model, by default all.

    Raises:
        CheckpointError: On every rank, if their weights differ, a table's rows are older than the parameters,
            safetensors cannot hold a value, or a write fails.

    Example:
        >>> model, copy = ol.shard_layer(nn.Linear(2, 2), ol.init_mesh(dp=2)), nn.Linear(2, 2)
        >>> ol.save_pretrained(model, "exported")
        >>> ol.load_state_dict(copy, "exported")
        >>> torch.equal(copy.weight, model.weight.full_tensor())
        True
    """
    coordinator = Coordinator("save_pretrained", group)
    folder = coordinator.require_one_folder(path)
    export = _Export(coordinator)
    with torch.no_grad(), contextlib.ExitStack() as held:
        _require_same(coordinator, coordinator.step(lambda: export.collect(model, max_shard_size, dtype)))
        coordinator.require_agreement(export.tensors)
        _require_equal_replicas(coordinator, coordinator.step(export.checksums))
        order = coordinator.on_first(lambda: list(export.tensors))  # ranks may have filled their dicts in others
        _require_same(coordinator, coordinator.step(lambda: export.arrange(order)))
        drafts = _Drafts(folder, held)
        coordinator.on_first(lambda: drafts.start(export.describe))
        total = sum(tensor.nbytes for file in export.files for tensor in file.tensors.values())
        with progress(f"saving {path}", total, first=coordinator.index == 0) as advance:
            for file in export.files:
                export.write(file, drafts, advance)
        coordinator.on_first(lambda: drafts.commit(export.indexes, [each.file for each in export.weights]))
        coordinator.on_first(lambda: _warn_of_adapter(folder, export.weights))


def _warn_of_adapter(folder: Path, weights: list[libraries.Weights]) -> None:
    if any(each.file == WEIGHTS for each in weights) and (folder / ADAPTER_CONFIG).is_file():
        warnings.warn(
            f"save_pretrained: {folder} holds an adapter too, which from_pretrained will add to this model. If it has "
            f"been merged, remove {ADAPTER_CONFIG}, or save to another folder.",
            stacklevel=2,
        )


def _require_same(coordinator: Coordinator, lists: list[list[str]]) -> None:
    for rank, theirs in zip(coordinator.ranks, lists, strict=True):
        if different := sorted(set(theirs) ^ set(lists[0])):
            raise CheckpointError(
                f"{coordinator.name}: ranks {coordinator.ranks[0]} and {rank} disagree about {different[0]}. "
                "Give all the same model and arguments."
            )


def _require_equal_replicas(coordinator: Coordinator, reports: list[dict[str, list[str]]]) -> None:
    seen: dict[tuple[str, str], str] = {}
    for name, (region, checksum) in (item for report in reports for item in report.items()):
        if seen.setdefault((name, region), checksum) != checksum:
            raise CheckpointError(
                f"{coordinator.name}: {name} differs between ranks, and the file holds one value. Broadcast the "
                "one that you want, or give a group of one rank. ol.save_state_dict keeps every rank's."
            )


def _size(value: Any) -> int:
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?\s*", value.upper())):
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
    else:
        size = int(value) if type(value) in (int, float) and value < float("inf") else 0
    if size < 1:
        raise CheckpointError(f'max_shard_size is {value!r}. Give a number of bytes, or a size such as "5GB".')
    return size


def _dtype(value: Any) -> torch.dtype | None:
    dtype = getattr(torch, value.removeprefix("torch."), value) if isinstance(value, str) else value
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype in safetensors_io.CODES):
        return dtype
    raise CheckpointError(f"dtype is {value!r}. Give a floating-point dtype, such as torch.bfloat16.")


def _parts(tensors: Mapping[str, Tensor], most: float) -> list[dict[str, Tensor]]:
    """In order, and as `huggingface_hub` does it: a tensor above the limit has a file of its own."""
    parts, current, size = [], dict[str, Tensor](), 0
    for name, tensor in tensors.items():
        if tensor.nbytes > most:
            parts.append({name: tensor})
            continue
        if size + tensor.nbytes > most:
            parts.append(current)
            current, size = {}, 0
        current[name], size = tensor, size + tensor.nbytes
    return [*parts, current] if current or not parts else parts


class _File(NamedTuple):
    name: str
    tensors: dict[str, Tensor]
    ties: dict[str, str]


class _Export:
    """One rank's part in a save. `tensors` are the model's, and those in `files` are deferred ones made from them."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self.tensors: dict[str, Tensor] = {}
        self.files: list[_File] = []
        self.indexes: dict[str, dict[str, Any]] = {}
        self._device = "cpu" if coordinator.index == 0 else "meta"
        self._evaluator = Evaluator(self._read, self._device)

    def _read(self, key: str, region: regions.Region, target: Tensor) -> None:
        gather.read(self._coordinator.ranks[0], self.tensors[key], region, target)

    def _key(self, weights: libraries.Weights, name: str) -> str:
        return os.path.join(os.path.dirname(weights.file), name)

    def collect(self, model: Any, max_shard_size: Any, dtype: Any) -> list[str]:
        self._most, self._dtype = _size(max_shard_size), _dtype(dtype)
        if isinstance(model, Mapping):
            ages = Ages()
            for name, value in model.items():
                ages.note(value, str(name))
            ages.require_same()
        self.weights, self.describe = libraries.contents_of(model, self._dtype)
        for weights in self.weights:
            for name, value in weights.state.items():
                self.tensors[self._key(weights, str(name))] = self._checked(name, value)
        return [f"{name}: {shards.type_text(tensor.dtype, tensor.shape)}" for name, tensor in self.tensors.items()]

    def _checked(self, name: Any, value: Any) -> Tensor:
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise CheckpointError(f"{name} is no tensor, and safetensors holds nothing else. Use ol.save_state_dict.")
        tensor = shards.normalized(value, name)
        if shards.is_meta(tensor) or tensor.dtype not in safetensors_io.CODES:
            raise CheckpointError(f"{name} is {tensor.dtype} on {tensor.device}, which safetensors cannot hold.")
        if isinstance(tensor, DistTensor) and not set(layout_of(tensor).mesh.ranks) <= set(self._coordinator.ranks):
            raise CheckpointError(f"{name} is partly on ranks outside the group. Give a group that holds its mesh.")
        if isinstance(tensor, DistTensor) and self._coordinator.index == 0 and gather.is_sibling(tensor, comm.rank()):
            raise CheckpointError(f"{name} is on a sub-mesh that lacks the first rank. Give that sub-mesh's group.")
        return tensor

    def checksums(self) -> dict[str, tuple[str, str]]:
        """Of the part of each tensor that this rank holds."""
        found = {}
        for name in sorted(self.tensors):  # since reducing communicates
            tensor = self.tensors[name] = reduced(self.tensors[name])
            if (part := shards.local_shard(tensor)) is not None:
                found[name] = str(part.region), safetensors_io.checksum(bytes_of(part.local))
        return found

    def arrange(self, order: list[str]) -> list[str]:
        """Decide which file holds what."""
        places = {key: place for place, key in enumerate(order)}
        for weights in self.weights:
            names = sorted(weights.state, key=lambda name: places[self._key(weights, name)])
            own = {name: self.tensors[self._key(weights, name)] for name in names}
            tensors = {name: Deferred.of(self._key(weights, name), t.shape, t.dtype) for name, t in own.items()}
            cast = {name: t.to(self._dtype) if t.is_floating_point() else t for name, t in tensors.items()}
            parts = _parts(weights.convert(cast), self._most if weights.may_split else float("inf"))  # type: ignore[arg-type]
            if len(parts) == 1:
                self.files.append(_File(weights.file, parts[0], weights.ties))
                continue
            stem = weights.file.removesuffix(".safetensors")
            named = {f"{stem}-{n:05d}-of-{len(parts):05d}.safetensors": part for n, part in enumerate(parts, 1)}
            self.files += [
                _File(file, part, {name: to for name, to in weights.ties.items() if to in part})
                for file, part in named.items()
            ]
            self.indexes[weights.file + _INDEX] = {
                "metadata": weights.metadata | {"total_size": sum(t.nbytes for part in parts for t in part.values())},
                "weight_map": {name: file for file, part in named.items() for name in part},
            }
        return [f"{name} in {file.name}: {t.dtype}" for file in self.files for name, t in file.tensors.items()]

    def write(self, file: _File, drafts: "_Drafts", advance: Callable[[int], None]) -> None:
        coordinator = self._coordinator
        head, order = safetensors_io.header({name: (t.dtype, t.shape) for name, t in file.tensors.items()}, file.ties)
        coordinator.on_first(lambda: drafts.open(file.name, head))
        for tensor in (file.tensors[name] for name in order):
            for region in regions.blocks(tensor.shape, gather.BLOCK // tensor.dtype.itemsize):
                coordinator.step(functools.partial(self._write_block, tensor, region, drafts))
                advance(regions.size_of(region) * tensor.dtype.itemsize)
        coordinator.on_first(drafts.close)

    def _write_block(self, tensor: Tensor, region: regions.Region, drafts: "_Drafts") -> None:
        block = torch.empty(regions.shape_of(region), dtype=tensor.dtype, device=self._device)
        self._evaluator.fill(tensor, region, block)
        if self._coordinator.index == 0:
            drafts.write(bytes_of(block))


class _Drafts:
    """Each file is written under a temporary name, and they are renamed when all are complete."""

    def __init__(self, folder: Path, held: contextlib.ExitStack) -> None:
        self._folder, self._held = folder, held
        self._names: list[str] = []

    def start(self, describe: libraries.Describe) -> None:
        with commit.writing_to(self._folder), tempfile.TemporaryDirectory() as scratch:
            commit.make(self._folder)
            self._held.enter_context(files.locked(self._folder))
            # Closed in this order, so that an index or a lone file of weights appears last.
            self._last, self._weights, self._others = (self._held.enter_context(contextlib.ExitStack()) for _ in "123")
            self._open = self._held.enter_context(contextlib.ExitStack())
            if (self._folder / _CARD).is_file():  # peft adds to it
                shutil.copyfile(self._folder / _CARD, Path(scratch, _CARD))
            describe(Path(scratch))
            for file in Path(scratch).rglob("*"):
                name = os.fspath(file.relative_to(scratch))
                if file.is_file() and file.suffix != ".safetensors" and not self._has(name, file.read_bytes()):
                    shutil.copyfile(file, self._draft(name, self._others))

    def _has(self, name: str, content: bytes) -> bool:
        return name == _CARD and (self._folder / name).is_file() and (self._folder / name).read_bytes() == content

    def _draft(self, name: str, stack: contextlib.ExitStack) -> Path:
        commit.make((target := self._folder / name).parent)
        files.remove_drafts(target)
        self._names.append(name)
        like = files.most_private(target.parent.glob("*.safetensors")) if target.suffix == ".safetensors" else None
        return stack.enter_context(files.replacing(target, like=None if target.is_file() else like))

    def open(self, name: str, head: bytes) -> None:
        self._path = self._folder / name
        with commit.writing_to(self._path):
            self._writer = self._open.enter_context(Writer(self._draft(name, self._weights)))
        self.write(head)

    def write(self, data: bytes | memoryview) -> None:
        with commit.writing_to(self._path):
            self._writer.write(data)

    def close(self) -> None:
        with commit.writing_to(self._path):
            self._open.close()

    def commit(self, indexes: dict[str, dict[str, Any]], weights: list[str]) -> None:
        with commit.writing_to(self._folder):
            for name, fields in indexes.items():
                self._draft(name, self._last).write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")
            for name in indexes:  # or a kill would leave it naming a mixture of old and new parts
                (self._folder / name).unlink(missing_ok=True)
            for stack in (self._others, self._weights, self._last):
                stack.close()
            for name in weights:
                for stale in _files_like(self._folder / name):
                    if os.fspath(stale.relative_to(self._folder)) not in self._names:
                        stale.unlink()


def _files_like(path: Path) -> list[Path]:
    """Whatever a save of these weights may have left, with any limit on its files' size."""
    pattern = re.escape(path.stem) + r"(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"
    return [file for file in path.parent.iterdir() if re.fullmatch(pattern, file.name)]
