"""What `grad_fn` returns. The real nodes work on shards, so they may be looked at, but hand out no tensors."""

import functools
import weakref
from typing import Any

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.tensor.dist_tensor import DistTensor

_STRUCTURE = {"name", "metadata", "requires_grad", "_sequence_nr"}


class ShardNode:
    """Stands for a node of the shards' graph."""

    __slots__ = ("__weakref__", "_node")

    def __init__(self, node: Any) -> None:
        self._node = node

    @property
    def next_functions(self) -> tuple[tuple[Any, int], ...]:
        return tuple((_stand_in(node), index) for node, index in self._node.next_functions)

    def __repr__(self) -> str:
        return repr(self._node)

    def __getattr__(self, name: str) -> Any:
        node = self._node
        if name.startswith("__"):
            raise AttributeError(name)
        # The node of a user's Function translates for its hooks, and holds what the user put on `ctx`.
        is_adapter = hasattr(node, "oarlock_function") and "saved_" not in name
        if name in _STRUCTURE or is_adapter or not hasattr(type(node), name):
            return getattr(node, name)
        raise UnsupportedError(
            f"grad_fn.{name}: the graph of a DistTensor holds this rank's part of each value and gradient. Use the "
            "tensor's register_hook or register_post_accumulate_grad_hook, a module's register_full_backward_hook "
            "in place of register_backward_hook, and the tensor in place of its GradientEdge."
        )


_stand_ins: weakref.WeakValueDictionary[int, ShardNode] = weakref.WeakValueDictionary()


@functools.cache
def _class_named(name: str) -> type[ShardNode]:
    """Programs tell nodes apart by their class's name."""
    return type(name, (ShardNode,), {"__slots__": ()})


def _stand_in(node: Any) -> ShardNode | None:
    if node is None:
        return None
    return _stand_ins.get(id(node)) or _stand_ins.setdefault(id(node), _class_named(type(node).__name__)(node))


def real_node(node: Any) -> Any:
    return node._node if isinstance(node, ShardNode) else node


DistTensor.grad_fn = property(lambda self: _stand_in(self._local.grad_fn))  # type: ignore[assignment]
_torch.patches.accept_node_stand_ins(real_node)
