"""Serialize a value as a pickle with out-of-band buffers (protocol 5) and a list of RRefs, and read it back."""

import io
import marshal
import pickle
import types
from typing import Any

import numpy as np
import torch

from oarlock.rpc.errors import RpcError, RpcTypeError, reduce_error
from oarlock.rpc.runtime import contexts
from oarlock.rpc.runtime.refcounts import Handle, RefCounter
from oarlock.rpc.serialize import fast_path, pickler
from oarlock.rpc.serialize.buffers import DTYPE_NAMES, Part, as_tensor
from oarlock.rpc.serialize.devices import on_own_device
from oarlock.rpc.transport.rendezvous import PeerInfo

_PLACEHOLDER = bytearray(1)


def _with_grad(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.requires_grad_()


def _as_subclass(tensor: torch.Tensor, kind: type, requires_grad: bool, attributes: dict) -> torch.Tensor:
    tensor = tensor.as_subclass(kind).requires_grad_(requires_grad)
    tensor.__dict__.update(attributes)
    return tensor


def _handle_at(index: int) -> Handle:
    raise RpcError("An RRef can be unpickled only as part of a call or its result.")


# What the recipes below call to rebuild a value. These skip cloudpickle's checks.
_BY_NAME = {as_tensor, pickler.look_up, _with_grad, _as_subclass, _handle_at, contexts.receive, on_own_device}


class Packet:
    """A value that is ready to send. Its parts are still the sender's own memory."""

    __slots__ = ("body", "handles", "nbytes", "parts")

    def __init__(self, body: bytes, parts: list[Part], handles: list[Handle]) -> None:
        self.body, self.parts, self.handles = body, parts, handles
        self.nbytes = len(body)
        for part in parts:
            self.nbytes += part.nbytes


class _Packer(pickler.Pickler):
    def __init__(self, codec: "Codec") -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, codec.script_names, self._on_buffer)
        self._codec = codec
        self._parts: list[Part] = []
        self._handles: list[Handle] = []
        self._tensor: torch.Tensor | None = None
        self._context: contexts.Context | None = None

    def pack(self, value: Any, context: contexts.Context | None) -> Packet:
        parts, handles, self._context = self._parts, self._handles, context
        pickle.Pickler.dump(self, value)
        body = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        self.memo: Any = {}  # clear_memo would keep, and go on clearing, a table as large as the largest message
        self.globals_ref.clear()
        self._parts, self._handles, self._context = [], [], None
        if handles:
            parts.append(memoryview(marshal.dumps([(h.owner, h.key, h.generation + 1) for h in handles])))
        return Packet(body, parts, handles)

    def _on_buffer(self, buffer: pickle.PickleBuffer) -> None:
        # A tensor has no buffer of its own to offer, so a placeholder marks its place in the pickle.
        self._parts.append(buffer.raw() if self._tensor is None else self._tensor)
        self._tensor = None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.FunctionType or isinstance(obj, type):
            return NotImplemented if kind is types.FunctionType and obj in _BY_NAME else super().reducer_override(obj)
        if isinstance(obj, torch.Tensor):
            return self._reduce_tensor(obj)
        if kind is Handle:
            if obj.refcounts is not self._codec.refcounts:
                raise RpcTypeError("this RRef belongs to a job that has been shut down")
            self._handles.append(obj)
            return _handle_at, (len(self._handles) - 1,)
        if kind is np.ndarray and not obj.flags.forc and not obj.dtype.hasobject:
            return np.ascontiguousarray(obj).__reduce_ex__(5)
        if isinstance(obj, BaseException) and not _has_own_reduce(kind):
            return reduce_error(obj)
        if isinstance(obj, torch.Future):
            raise RpcTypeError("a Future cannot travel. Mark a function that returns one with async_execution")
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        if kind is not torch.Tensor and hasattr(kind, "is_dist") and tensor.is_dist():  # type: ignore[attr-defined]
            raise RpcTypeError(
                "a DistTensor is spread over several ranks. Send x.full_tensor(), which every rank of its mesh "
                "must call, or this rank's shard, x.to_local()"
            )
        if tensor.is_meta:
            return NotImplemented
        if tensor.requires_grad and (context := self._context):
            return contexts.receive, (tensor.detach(), context.id, self._codec.rank, context.record(tensor))
        if kind is not torch.Tensor:
            if not _is_plain_subclass(kind):
                return NotImplemented
            return _as_subclass, (tensor.detach().as_subclass(torch.Tensor), kind, tensor.requires_grad, vars(tensor))
        if tensor.requires_grad:
            return _with_grad, (tensor.detach(),)
        if not tensor.is_cpu:
            return on_own_device, (tensor.cpu(),)
        if tensor.layout is not torch.strided or tensor.is_nested:
            return NotImplemented  # PyTorch breaks it into dense tensors, which come back here
        if tensor.is_quantized:
            return tensor.clone().__reduce_ex__(5)
        self._tensor = tensor
        return as_tensor, (pickle.PickleBuffer(_PLACEHOLDER), DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))


def _has_own_reduce(kind: type) -> bool:
    return any(base.__module__ != "builtins" and {"__reduce__", "__reduce_ex__"} & {*vars(base)} for base in kind.mro())


def _is_plain_subclass(kind: Any) -> bool:
    hooks = "__reduce_ex__", "__torch_dispatch__", "__setstate__"
    return all(getattr(kind, hook) is getattr(torch.Tensor, hook) for hook in hooks)


class _Unpacker(pickle.Unpickler):
    handles: list[Handle]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.handles.__getitem__ if found is _handle_at else found


class Codec:
    """Packs values for one peer, and unpacks those from it."""

    def __init__(self, refcounts: RefCounter, mine: PeerInfo, peer: PeerInfo) -> None:
        self.refcounts, self.rank = refcounts, mine.rank
        same_script = mine is peer or (mine.script and mine.script == peer.script)
        self.script_names = set(peer.script_names) if same_script else None
        self._idle_packers: list[_Packer] = []

    def pack_call(self, request: tuple, context: contexts.Context | None) -> Packet:
        keep, label, fn, args, kwargs = request
        parts: list[Part] = []
        body = None if keep or kwargs else fast_path.pack_call(label, fn, args, self.script_names or (), parts)
        return Packet(body, parts, []) if body else self.pack(request, context)

    def pack_result(self, result: Any, context: contexts.Context | None) -> Packet:
        parts: list[Part] = []
        body = fast_path.pack_result(result, parts)
        return Packet(body, parts, []) if body else self.pack(result, context)

    def pack(self, value: Any, context: contexts.Context | None = None) -> Packet:
        try:
            packer = self._idle_packers.pop()
        except IndexError:
            packer = _Packer(self)
        try:
            packet = packer.pack(value, context)
        except BaseException:
            packer.__dict__.clear()  # it is in a cycle, and would hold the value until the collector ran
            packer.clear_memo()
            raise
        self._idle_packers.append(packer)
        return packet

    def claim_handles(self, parts: list) -> list[Handle]:
        """Take the handles off a message. They are made first, so that they are counted even if unpickling fails."""
        return [Handle(self.refcounts, *fields) for fields in marshal.loads(parts.pop())]

    def unpack(self, body: Any, parts: list, handles: list[Handle] | None) -> Any:
        try:
            if body[0] == fast_path.FIRST_BYTE:
                return fast_path.unpack(body, parts)
            if not handles:
                return pickle.loads(body, buffers=parts)
            unpacker = _Unpacker(io.BytesIO(body), buffers=parts)
            unpacker.handles = handles
            return unpacker.load()
        finally:
            parts.clear()  # so that a block is free as soon as its tensor is
