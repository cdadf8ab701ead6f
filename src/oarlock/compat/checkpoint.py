"""The calls of `torch.distributed.checkpoint`, which here write and read oarlock's checkpoints."""

import contextlib
import io
import os
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
import torch.distributed as dist

from oarlock import _torch, comm
from oarlock.checkpoint import loading, saving
from oarlock.checkpoint.format import index
from oarlock.compat import flat_state
from oarlock.compat.sharded_tensor import as_part, write_back
from oarlock.errors import CheckpointError, UnsupportedError

__all__ = [
    "CheckpointException",
    "DefaultLoadPlanner",
    "DefaultSavePlanner",
    "FileSystemReader",
    "FileSystemWriter",
    "Stateful",
    "async_save",
    "dcp_to_torch_save",
    "load",
    "load_state_dict",
    "save",
    "save_state_dict",
    "torch_save_to_dcp",
]

CheckpointException = CheckpointError
PathLike = str | os.PathLike
_MARKER = ".metadata"
"""PyTorch's index. Programs look for a file of this name to tell whether there is a checkpoint to resume from."""


@runtime_checkable
class Stateful(Protocol):
    """An object at the top of a state, saved as its `state_dict()`. Each rank calls these methods on its own."""

    def state_dict(self) -> dict[str, Any]:
        """What to save, and the tensors to load into."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the loaded `state_dict`."""


class _StorageOrPlanner:
    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            raise UnsupportedError(
                f"{cls.__name__}: oarlock plans and writes its own files, and would never call this class's methods. "
                "Change the state before saving it, or keep torch.distributed.checkpoint."
            )


class FileSystemWriter(_StorageOrPlanner):
    """Names the folder to save to. Each rank makes its own.

    Args:
        path: The folder.
        overwrite: Whether a checkpoint that is there may be replaced.
        single_file_per_rank, sync_files, thread_count, per_thread_copy_ahead: Ignored: they tune PyTorch's files.
        cache_staged_state_dict, serialization_format: Ignored too.
    """

    def __init__(
        self,
        path: PathLike,
        single_file_per_rank: bool = True,
        sync_files: bool = True,
        thread_count: int = 1,
        per_thread_copy_ahead: int = 10_000_000,
        cache_staged_state_dict: bool = False,
        overwrite: bool = True,
        _extensions: Any = None,
        serialization_format: Any = None,
    ) -> None:
        self.path, self.overwrite = _local(path), overwrite

    @property
    def checkpoint_id(self) -> Path:
        """The folder."""
        return self.path

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        """Use the folder `checkpoint_id`, if one is given."""
        self.path = _local(checkpoint_id or self.path)


class FileSystemReader(_StorageOrPlanner):
    """Names the folder to load from, `path`. Each rank makes its own."""

    def __init__(self, path: PathLike, _extension_registry: Any = None) -> None:
        self.path = _local(path)

    checkpoint_id, reset = FileSystemWriter.checkpoint_id, FileSystemWriter.reset

    def read_metadata(self) -> Any:
        """PyTorch's `Metadata`: the dotted name of each saved value, with a tensor's size and dtype."""
        return _metadata(_check_format(self.path))


class DefaultSavePlanner(_StorageOrPlanner):
    """The only planner for a save, which always writes replicas once. Each rank makes its own.

    Args:
        flatten_state_dict, flatten_sharded_tensors, dedup_replicated_tensors: Ignored.
        dedup_save_to_lowest_rank, enable_plan_caching: Ignored.
    """

    def __init__(
        self,
        flatten_state_dict: bool = True,
        flatten_sharded_tensors: bool = True,
        dedup_replicated_tensors: bool | None = None,
        dedup_save_to_lowest_rank: bool = False,
        enable_plan_caching: bool = False,
    ) -> None:
        pass


class DefaultLoadPlanner(_StorageOrPlanner):
    """The only planner for a load. Each rank makes its own.

    Args:
        flatten_state_dict, flatten_sharded_tensors: Ignored.
        allow_partial_load: Leave a value that the checkpoint lacks as it is, where that would be an error.
    """

    def __init__(
        self, flatten_state_dict: bool = True, flatten_sharded_tensors: bool = True, allow_partial_load: bool = False
    ) -> None:
        self.allow_partial_load = allow_partial_load


def _local(path: PathLike) -> Path:
    if "://" in os.fspath(path):
        raise UnsupportedError(
            f"oarlock's checkpoints are folders, and {path} is a URL. Give a path that all ranks share."
        )
    return Path(path)


def _is_pickle(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(1) == b"\x80"
    return False


def _check_format(folder: Path) -> Path:
    if not index.exists(folder) and _is_pickle(folder / _MARKER):
        raise CheckpointError(
            f"{folder} is in PyTorch's format, which is a pickle and which oarlock does not open. Load it once with "
            "torch.distributed.checkpoint.load, and save the state with ol.save_state_dict."
        )
    return folder


def _metadata(folder: Path) -> Any:
    """The dotted name of each saved value, with a tensor's size and dtype."""
    from torch.distributed.checkpoint import metadata

    saved, entries = index.read(folder), dict[str, Any]()
    for name, node in flat_state.saved_leaves(saved.state):
        tag, number = flat_state.first_variant(node)
        entries[name] = metadata.BytesStorageMetadata()
        if tag == "tensor":
            stored = saved.tensors[number]
            properties = metadata.TensorProperties(stored.dtype)
            entries[name] = metadata.TensorStorageMetadata(properties, torch.Size(stored.shape), [])
    return metadata.Metadata(entries)


def _finish_save(folder: Path) -> Any:
    (folder / _MARKER).write_text("This checkpoint is in oarlock's format. See it with `oarlock inspect`.\n")
    return _metadata(folder)


class _SaveFuture(Future):
    """Completes with the save. Reading its result marks the save's error as seen, so it is not reported at exit."""

    def __init__(self, save: Future, folder: Path) -> None:
        super().__init__()
        self._save, self._folder = save, folder
        self.set_running_or_notify_cancel()
        save.add_done_callback(self._finish)

    def _finish(self, save: Future) -> None:
        try:
            if error := Future.exception(save):
                raise error
            self.set_result(_finish_save(self._folder))
        except BaseException as failure:
            self.set_exception(failure)

    def result(self, timeout: float | None = None) -> Any:
        self._save.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._save.exception(timeout)
        return super().exception()


def _folder(call: str, checkpoint_id: PathLike | None, storage: Any, planner: Any) -> Path:
    for given in (storage, planner):
        if not isinstance(given, _StorageOrPlanner | None):
            raise UnsupportedError(
                f"{call}: oarlock plans and writes its own files, and cannot use a {type(given).__name__}. "
                "Give a checkpoint_id alone, or keep torch.distributed.checkpoint."
            )
    if storage is None and not checkpoint_id:
        raise CheckpointError(f"{call}: give the folder, as checkpoint_id.")
    if storage is None:
        return _local(checkpoint_id)  # type: ignore[arg-type]
    storage.reset(checkpoint_id)
    return storage.path


def _group(process_group: Any, no_dist: bool) -> Any:
    if not dist.is_initialized():
        return comm.Group(None, 0, (0,), "")  # without joining the launcher's job, as PyTorch does not
    return comm.group_of((comm.rank(),)) if no_dist else process_group


def _plain(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value.state_dict() if isinstance(value, Stateful) else value for key, value in state.items()}


def _save(state: Any, checkpoint_id: Any, writer: Any, planner: Any, group: Any, background: bool) -> Any:
    folder = _folder("save", checkpoint_id, writer, planner)
    if writer is not None and not writer.overwrite and index.exists(folder):
        raise CheckpointError(f"save: {folder} holds a checkpoint, and the writer has overwrite=False.")
    state = _torch.tree.map_leaves(lambda v: v.getvalue() if isinstance(v, io.BytesIO) else as_part(v), _plain(state))
    with warnings.catch_warnings(record=True) as caught:
        future = saving.save_state_dict(state, folder, background=background, group=group)
    for warning in caught:
        what, differs, _ = str(warning.message).partition("between ranks.")
        reworded = f"{what}{differs} Each rank will load its own again, where PyTorch would give all ranks one of them."
        warnings.warn(reworded if differs else warning.message, stacklevel=3)
    return _finish_save(folder) if future is None else _SaveFuture(future, folder)


def save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: PathLike | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Any:
    """Write a checkpoint in oarlock's format, atomically, and return its `Metadata`.

    Every rank of `process_group` must call it.

    Args:
        state_dict: Tensors, plain values and `Stateful` objects, nested in dicts and lists.
        checkpoint_id: The folder, which all ranks share.
        storage_writer: A `FileSystemWriter`, as another way to name the folder.
        planner: A `DefaultSavePlanner`, or None.
        process_group: The ranks that take part. The default is all of them.
        no_dist: Work in this process alone.
        use_collectives: Ignored.

    Raises:
        CheckpointError: The state cannot be saved.
        UnsupportedError: The folder is a URL, or the writer or planner is of another class.
    """
    return _save(state_dict, checkpoint_id, storage_writer, planner, _group(process_group, no_dist), False)


def async_save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: PathLike | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Any = None,
    async_checkpointer_type: Any = None,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Future:
    """`save` in the background. Returns a future of the `Metadata`, once the state has been copied.

    Every rank of `process_group` must call it.

    Args:
        state_dict, checkpoint_id, storage_writer, planner, process_group, no_dist, use_collectives: As for `save`.
        async_checkpointer_type, async_stager: Ignored.
    """
    return _save(state_dict, checkpoint_id, storage_writer, planner, _group(process_group, no_dist), True)


def load(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: PathLike | None = None,
    storage_reader: Any = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
) -> None:
    """Fill a state from a checkpoint, pairing values by dotted name. Every rank of `process_group` must call it.

    Args:
        state_dict: What to load. Tensors are filled in place, and other values are replaced.
        checkpoint_id: The folder.
        storage_reader: A `FileSystemReader`, as another way to name the folder.
        planner: A `DefaultLoadPlanner`, or None.
        process_group: The ranks that take part. The default is all of them.
        no_dist: Work in this process alone.

    Raises:
        CheckpointError: The checkpoint is missing, damaged or PyTorch's, or does not fit the state.

    Example:
        >>> dcp, folder = ol.compat.checkpoint, f"rank{ol.rank()}"
        >>> _ = dcp.save({"weight": torch.ones(2), "step": 7}, checkpoint_id=folder, no_dist=True)
        >>> state = {"weight": torch.zeros(2), "step": 0}
        >>> dcp.load(state, checkpoint_id=folder, no_dist=True)
        >>> state
        {'weight': tensor([1., 1.]), 'step': 7}
    """
    folder, plain = _check_format(_folder("load", checkpoint_id, storage_reader, planner)), _plain(state_dict)
    slots = list(flat_state.slots(plain))
    if planner is not None and planner.allow_partial_load:
        saved = dict(flat_state.saved_leaves(index.read(folder).state))
        slots = [slot for slot in slots if slot[0] in saved]
    # Tensors are filled in place, and any other leaf is replaced.
    leaves: Any = {
        name: as_part(held[key]) if isinstance(held[key], torch.Tensor) else None for name, held, key in slots
    }
    if leaves:  # oarlock would fill an empty dict with everything
        loading.load(leaves, folder, _group(process_group, no_dist), any_rank=True, view=flat_state.flattened)
    for name, holder, key in slots:
        if _torch.dtensor.is_sharded_tensor(holder[key]):
            write_back(holder[key], leaves[name])
            continue
        is_stream = isinstance(holder[key], io.BytesIO) and isinstance(leaves[name], bytes)
        holder[key] = io.BytesIO(leaves[name]) if is_stream else leaves[name]
    for key, value in sorted(state_dict.items()):
        if isinstance(value, Stateful):
            value.load_state_dict(plain[key])
        else:
            state_dict[key] = plain[key]


def save_state_dict(
    state_dict: dict[str, Any],
    storage_writer: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
) -> Any:
    """The older form of `save`. Every rank of `process_group` must call it.

    Args:
        state_dict, storage_writer, process_group, no_dist, planner: As for `save`.
        coordinator_rank: Ignored.
    """
    return _save(state_dict, None, storage_writer, planner, _group(process_group, no_dist), False)


def load_state_dict(
    state_dict: dict[str, Any],
    storage_reader: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
) -> None:
    """The older form of `load`. Every rank of `process_group` must call it.

    Args:
        state_dict, storage_reader, process_group, no_dist, planner: As for `load`.
        coordinator_rank: Ignored.
    """
    load(state_dict, storage_reader=storage_reader, planner=planner, process_group=process_group, no_dist=no_dist)


def dcp_to_torch_save(dcp_checkpoint_dir: PathLike, torch_save_path: PathLike) -> None:
    """Write all of the checkpoint in `dcp_checkpoint_dir` to the file `torch_save_path`. One process calls it."""
    state: dict[str, Any] = {}
    loading.load(state, _check_format(_local(dcp_checkpoint_dir)), _group(None, True), any_rank=True)
    torch.save(state, torch_save_path)


def torch_save_to_dcp(torch_save_path: PathLike, dcp_checkpoint_dir: PathLike) -> None:
    """Turn `torch_save_path`, a file of tensors and plain values, into a checkpoint in `dcp_checkpoint_dir`.

    One process calls it.
    """
    save(torch.load(torch_save_path, weights_only=True), checkpoint_id=dcp_checkpoint_dir, no_dist=True)
