"""Turn a value into a pickle and the parts that travel beside it, and back.

Functions and classes go by name where the receiver has them, and by value, through cloudpickle, where it has not.
"""

import contextlib
import hashlib
import io
import marshal
import pickle
import sys
import types
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from oarlock.rpc import contexts
from oarlock.rpc.errors import RpcError, RpcTypeError, reduce_error
from oarlock.rpc.parts import DTYPE_NAMES, Part, as_tensor
from oarlock.rpc.refs import Handle, Ledger
from oarlock.rpc.rendezvous import Card

_NAMED = (types.FunctionType, type)
_PLACEHOLDER = bytearray(1)


def this_script() -> tuple[str, list[str]]:
    """What identifies the program that is running, and the functions and classes that it has defined so far."""
    main = sys.modules["__main__"]
    names = [name for name, value in list(vars(main).items()) if isinstance(value, _NAMED) and _in_script(value)]
    try:
        source = Path(main.__file__).read_bytes()  # type: ignore[arg-type]
    except (AttributeError, OSError, TypeError):
        source = repr(sys.orig_argv[1:3]).encode() if sys.argv[:1] == ["-c"] else b""
    return hashlib.sha256(source).hexdigest() if source else "", names


def _in_script(named: Any) -> bool:
    return named.__module__ in ("__main__", "__mp_main__")


def _from_script(qualname: str, copy: bytes | None = None) -> Any:
    found: Any = sys.modules["__main__"]
    try:
        for name in qualname.split("."):
            found = getattr(found, name)
    except AttributeError:
        if copy is None:
            raise AttributeError(f"this worker has not defined {qualname}. Define it before init_rpc.") from None
        return pickle.loads(copy)
    return found


def _with_grad(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.requires_grad_()


def _as_subclass(tensor: torch.Tensor, kind: type, requires_grad: bool, attributes: dict) -> torch.Tensor:
    tensor = tensor.as_subclass(kind).requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _handle_at(index: int) -> Handle:
    raise RpcError("An RRef can be unpickled only as part of a call or its result.")


_OURS = {as_tensor, _from_script, _with_grad, _as_subclass, _handle_at, contexts.receive}


class Packet:
    """A value that is ready to send. Its parts are still the sender's own memory."""

    __slots__ = ("body", "handles", "nbytes", "parts")
    body: bytes
    parts: list[Part]
    handles: list[Handle]
    nbytes: int


class _Packer(cloudpickle.Pickler):
    def __init__(self, codec: "Codec") -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5, buffer_callback=self._on_buffer)
        self._codec = codec
        self._parts: list[Part] = []
        self._handles: list[Handle] = []
        self._tensor: torch.Tensor | None = None
        self._context: contexts.Context | None = None

    def pack(self, value: Any, context: contexts.Context | None) -> Packet:
        packet = Packet()
        parts = packet.parts = self._parts = []
        handles = packet.handles = self._handles = []
        self._context = context
        pickle.Pickler.dump(self, value)
        body = packet.body = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        self.memo = {}  # clear_memo would keep, and so go on clearing, a table as large as the largest message
        self.globals_ref.clear()
        self._parts, self._handles, self._context = [], [], None
        if handles:
            parts.append(memoryview(marshal.dumps([(h.owner, h.key, h.generation + 1) for h in handles])))
        packet.nbytes = len(body)
        for part in parts:
            packet.nbytes += part.nbytes
        return packet

    def _on_buffer(self, buffer: pickle.PickleBuffer) -> None:
        # A tensor has no buffer of its own to offer, so a placeholder marks its place in the pickle.
        self._parts.append(buffer.raw() if self._tensor is None else self._tensor)
        self._tensor = None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.FunctionType or isinstance(obj, type):
            return NotImplemented if kind is types.FunctionType and obj in _OURS else self._reduce_named(obj)
        if isinstance(obj, torch.Tensor):
            return self._reduce_tensor(obj)
        if kind is Handle:
            if obj.ledger is not self._codec.ledger:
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

    def _reduce_named(self, obj: Any) -> Any:
        names = self._codec.script_names
        if names is not None and _in_script(obj):
            # By name, the function sees the receiver's globals, which is where servers keep their state.
            qualname = obj.__qualname__
            with contextlib.suppress(AttributeError):
                if _from_script(qualname) is obj:
                    if qualname.partition(".")[0] in names:
                        return _from_script, (qualname,)
                    # The receiver may or may not have come to its definition by now.
                    with contextlib.suppress(Exception):
                        return _from_script, (qualname, cloudpickle.dumps(obj))
                    return _from_script, (qualname,)
        return super().reducer_override(obj)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        if kind is not torch.Tensor and hasattr(kind, "is_dist") and tensor.is_dist():  # type: ignore[attr-defined]
            raise RpcTypeError(
                "a DistTensor is spread over several ranks. Send x.full_tensor(), which every rank of its mesh "
                "must call, or this rank's shard, x.to_local()"
            )
        if not tensor.is_cpu:
            if tensor.is_meta:
                return NotImplemented
            raise RpcTypeError(f"a tensor is on {tensor.device}, and RPC carries CPU tensors. Send x.cpu()")
        if tensor.requires_grad and (context := self._context):
            return contexts.receive, (tensor.detach(), context.id, self._codec.rank, context.record(tensor))
        if kind is not torch.Tensor:
            if not _is_plain_subclass(kind):
                return NotImplemented
            return _as_subclass, (tensor.detach().as_subclass(torch.Tensor), kind, tensor.requires_grad, vars(tensor))
        if tensor.requires_grad:
            return _with_grad, (tensor.detach(),)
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

    def __init__(self, ledger: Ledger, mine: Card, peer: Card) -> None:
        self.ledger, self.rank = ledger, mine.rank
        same_script = mine is peer or (mine.script and mine.script == peer.script)
        self.script_names = set(peer.script_names) if same_script else None
        self._spare: list[_Packer] = []

    def pack(self, value: Any, context: contexts.Context | None = None) -> Packet:
        try:
            packer = self._spare.pop()
        except IndexError:
            packer = _Packer(self)
        try:
            packet = packer.pack(value, context)
        except BaseException:
            vars(packer).clear()  # it is in a cycle, and would hold the value until the collector ran
            packer.clear_memo()
            raise
        self._spare.append(packer)
        return packet

    def claim_handles(self, parts: list) -> list[Handle]:
        """Take the handles off a message. They are made first, so that they are counted even if unpickling fails."""
        return [Handle(self.ledger, *fields) for fields in marshal.loads(parts.pop())]

    def unpack(self, body: Any, parts: list, handles: list[Handle] | None) -> Any:
        try:
            if not handles:
                return pickle.loads(body, buffers=parts)
            unpacker = _Unpacker(io.BytesIO(body), buffers=parts)
            unpacker.handles = handles
            return unpacker.load()
        finally:
            parts.clear()  # so that a block is free as soon as its tensor is
