"""Plan a load: match the user's state with the saved one, key by key.

Planning changes nothing. It lists the tensors to fill, and returns a function that applies everything else.
"""

import collections
import difflib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oarlock import _torch
from oarlock.checkpoint import meta_init
from oarlock.checkpoint.format import values
from oarlock.checkpoint.format.index import Index
from oarlock.checkpoint.format.reader import StoredTensor
from oarlock.checkpoint.format.safetensors_io import bytes_of
from oarlock.checkpoint.format.values import Keys, Node, name_of, split
from oarlock.checkpoint.state import copies, generation, optimizers, shards, sparse, stateful, table_entries
from oarlock.checkpoint.state.owners import Owners
from oarlock.checkpoint.state.targets import Targets
from oarlock.errors import CheckpointError

if TYPE_CHECKING:
    from oarlock.checkpoint.state.table_loading import TableTargets

Apply = Callable[[], Any]
"""Called once the tensors are filled: puts plain values in place, and returns what the parent container must hold."""

_TABLE = {"ids": torch.int64, "rows": torch.float32, "settings": torch.uint8}


class LoadPlan:
    """Walks a state and the saved tree together, collecting the tensors to fill in `targets`."""

    def __init__(self, index: Index, owners: Owners, member: int | None) -> None:
        """`member` says whose values to take where each rank saved its own."""
        self._index, self._owners, self._member = index, owners, member
        self._objects = 0
        self._deferred: list[Callable[[], None]] = []
        self.targets = Targets()
        self.elements = 0
        """How many of the targets' this rank holds."""
        self.buffers: list[Callable[[], None]] = []

    @functools.cached_property
    def tables(self) -> "TableTargets":
        from oarlock.checkpoint.state.table_loading import TableTargets  # which imports `oarlock.sparse`

        return TableTargets(self._index)

    @property
    def has_tables(self) -> bool:
        return "tables" in vars(self)

    def match_state(self, state: Any) -> Apply:
        if isinstance(state, list) and not _needs_in_place(state):
            fresh = self._fresh(self._index.state, ())
            return lambda: state.__setitem__(slice(None), fresh())
        if not isinstance(state, Mapping | list) and not _is_fillable(state):
            raise CheckpointError(f"a {type(state).__name__} like this cannot be filled in place. Give a dict.")
        apply = self._match(state, self._index.state, ())
        for finish in self._deferred:
            finish()
        return apply

    def _variant(self, node: Node, keys: Keys) -> tuple[str, Any]:
        tag, contents = split(node)
        if tag != "by_rank":
            return tag, contents
        for members, variant in contents:
            if self._member in members:
                return split(variant)
        raise CheckpointError(
            f"{name_of(keys)} differed between the {self._index.ranks} ranks that saved it, and no value is "
            f"this rank's. Load it on {self._index.ranks} ranks, or leave it out of the state."
        )

    def _stored(self, node: Node, keys: Keys) -> StoredTensor | None:
        tag, contents = self._variant(node, keys)
        if tag == "table":
            return self.tables.stored(*contents)
        return self._index.tensors[contents] if tag == "tensor" else None

    def _items(self, node: Node, keys: Keys) -> dict[Any, Node]:
        tag, contents = self._variant(node, keys)
        if tag not in values.MAPPINGS:
            raise CheckpointError(f"{name_of(keys)} is saved as {_kind(tag, contents)}, not as a dict.")
        return values.items_of(contents)

    def _match(self, own: Any, node: Node, keys: Keys) -> Apply:
        if table_entries.is_entry(own):
            tag, contents = self._variant(node, keys)
            if tag not in ("table", "tensor"):
                raise CheckpointError(f"{name_of(keys)} is saved as {_kind(tag, contents)}, not as a table's entry.")
            self.tables.add(own, contents if tag == "table" else self._index.tensors[contents], name_of(keys))
            return lambda: own
        if isinstance(own, Tensor) and sparse.is_sparse(own):
            tag, contents = self._variant(node, keys)
            if tag != "sparse" or contents[1] != list(own.shape):
                raise CheckpointError(
                    f"{name_of(keys)} is a sparse tensor of shape {list(own.shape)}, and is saved as "
                    f"{_kind(tag, contents)}. Build it as it was when it was saved."
                )
            fresh = self._fresh(node, keys)
            return lambda: sparse.fill(own, fresh())
        if isinstance(own, Tensor):
            if (stored := self._stored(node, keys)) is None:
                kind = _kind(*self._variant(node, keys))
                raise CheckpointError(f"{name_of(keys)} is saved as {kind}, not as a tensor. Put None in its place.")
            is_new = own not in self.targets
            self.targets.add(own, stored, name_of(keys))
            self.elements += shards.local_size(own) * is_new
            return lambda: own
        if (access := stateful.access(own)) is not None:
            return self._object(own, access, node, keys)
        if optimizers.is_optimizer_state(own):
            return self._optimizer(own, node, keys, None)
        tag, contents = self._variant(node, keys)
        if isinstance(own, Mapping) and (tag in values.MAPPINGS or not keys or _needs_in_place(own)):
            return self._mapping(own, node, keys)
        if isinstance(own, list | tuple) and (_needs_in_place(own) or hasattr(own, "_make")):
            if tag in values.SEQUENCES and len(contents) == len(own):
                return self._sequence(own, contents, keys)
            if not self._objects and _needs_in_place(own):
                raise CheckpointError(f"{name_of(keys)} has {len(own)} items, and is saved as {_kind(tag, contents)}.")
        return self._fresh(node, keys)

    def _fresh(self, node: Node, keys: Keys) -> Apply:
        """A value for which the state has no template. Its tensors are plain and unsharded."""
        tag, contents = self._variant(node, keys)
        if (stored := self._stored(node, keys)) is not None:
            return self._match(torch.empty(stored.shape, dtype=stored.dtype, device="cpu"), node, keys)
        if tag == "sparse":
            parts = self._fresh(contents[2], keys)
            return lambda: sparse.put_together(contents[0], contents[1], parts())
        if tag == "array":
            data = self._fresh(contents[2], keys)
            return lambda: values.to_array(contents[0], contents[1], bytes_of(data())).copy()
        if tag in values.MAPPINGS:
            items = {key: self._fresh(item, (*keys, key)) for key, item in values.items_of(contents).items()}
            return lambda: values.MAPPINGS[tag]({key: apply() for key, apply in items.items()})
        if tag in values.SEQUENCES:
            appliers = [self._fresh(item, (*keys, number)) for number, item in enumerate(contents)]
            return lambda: values.SEQUENCES[tag](apply() for apply in appliers)
        if tag == "deque":
            inner = self._fresh(contents[1], keys)
            return lambda: collections.deque(inner(), contents[0])
        value = values.decode({tag: contents} if tag else contents, keys)
        return lambda: value

    def _sequence(self, own: Any, nodes: list[Node], keys: Keys) -> Apply:
        appliers = [self._match(item, node, (*keys, i)) for i, (item, node) in enumerate(zip(own, nodes, strict=True))]

        def finish() -> Any:
            items = [apply() for apply in appliers]
            if isinstance(own, tuple):
                return getattr(own, "_make", tuple)(items)
            own[:] = items
            return own

        return finish

    def _mapping(self, own: Any, node: Node, keys: Keys, owner: Any = None) -> Apply:
        """The user's keys choose what to load, unless the dict is plain data, or empty, or an object's own."""
        saved, in_place = self._items(node, keys), _needs_in_place(own)
        is_data = bool(keys) and not in_place and not values.holds_tensor(node)
        is_fields = not isinstance(own, collections.Counter) and all(isinstance(key, str) for key in own)
        is_model = isinstance(owner, nn.Module) or (self._objects > 0 and _torch.modules.is_module_state(own))
        module = owner if isinstance(owner, nn.Module) else self._module_of(own, is_model)
        # What a module adapts as it loads is for that module to check, and must not be overwritten before it looks.
        prefixes = tuple(_adapting(module)) if module is not None and is_model else ()
        adapted = {key for key in (*own, *saved) if isinstance(key, str) and key.startswith(prefixes)}
        wanted = [key for key in own if key in saved or is_fields or not is_data]
        require_keys([key for key in wanted if key not in adapted], list(saved), keys, self._index.path.parent)
        if is_model and (extra := [key for key in saved if key not in own and key not in adapted]):
            raise CheckpointError(
                f"the checkpoint has {name_of((*keys, extra[0]))}{_more(extra)}, which the module lacks. "
                "To load part of a model on purpose, give its state_dict() in place of the module."
            )
        if is_data or not own or self._objects:
            wanted = list(saved)
        detached, appliers = self._copies(own, saved, keys), dict[Any, Apply]()
        for key in wanted:
            template = None if key in detached else own.get(key)
            if key in adapted and (found := self._variant(saved[key], (*keys, key)))[0] == "table":
                appliers[key] = functools.partial(_same, self.tables.entry(*found[1]))
                continue
            if key in adapted and isinstance(template, Tensor):
                template = self._stand_in(template, saved[key], (*keys, key))
            appliers[key] = self._match(template, saved[key], (*keys, key))
        if not isinstance(own, MutableMapping):
            if any(key not in own or not _is_fillable(own[key]) for key in wanted):
                raise CheckpointError(f"{name_of(keys)} is read-only, so its values cannot be replaced. Give a dict.")
            return lambda: [apply() for apply in appliers.values()] and own
        if module is not None:
            self._deferred.append(functools.partial(self._add_unsaved, module, keys))
        replace = functools.partial(_replace, own, appliers)
        return replace if self._objects else copies.handing_back(self._owners, own, name_of(keys), replace)

    def _module_of(self, own: Mapping[Any, Any], is_model: bool) -> nn.Module | None:
        """The module whose `state_dict()` this is. The search is slow, so it is left out if it would change nothing."""
        tensors = [value for value in own.values() if isinstance(value, Tensor)]
        matters = is_model or self._index.generation or _torch.empty_buffers.is_any()
        return self._owners.module(own) if tensors and (matters or any(map(shards.is_meta, tensors))) else None

    def _stand_in(self, tensor: Tensor, node: Node, keys: Keys) -> Tensor | None:
        """Other memory in the same layout, or None for a plain tensor of the saved shape."""
        stored = self._stored(node, keys)
        if stored is None or not shards.is_dense(tensor) or stored.shape != tensor.shape:
            return tensor if shards.is_dense(tensor) and shards.is_meta(tensor) else None
        return tensor if shards.is_meta(tensor) else shards.empty_like(tensor)

    def _copies(self, own: Mapping[Any, Any], saved: dict[Any, Node], keys: Keys) -> set[str]:
        """Entries that are not a module's own memory, and may change size: only its `load_state_dict` takes them."""
        found = {key for key in own if self._objects and isinstance(key, str) and key.endswith("_extra_state")}
        for prefix in (
            key.removesuffix("settings") for key in own if isinstance(key, str) and key.endswith("settings")
        ):
            parts = [own.get(prefix + end) for end in _TABLE]
            is_table = [getattr(part, "dtype", None) for part in parts] == list(_TABLE.values())
            if is_table and not any(map(table_entries.is_entry, parts)):
                name, rows = name_of((*keys, f"{prefix}rows")), own[f"{prefix}rows"]
                if not self._objects:
                    raise CheckpointError(
                        f"{name} is a copy of a sparse table's rows, and filling it would not change the table. "
                        "Give the module, or its state_dict() as it comes."
                    )
                stored = self._stored(saved[f"{prefix}rows"], keys)
                if stored is None or stored.shape[1:] != rows.shape[1:]:
                    raise CheckpointError(
                        f"{name} is saved with another width than {rows.shape[1]}. Use the same table."
                    )
                found |= {prefix + end for end in _TABLE}
        return found

    def _add_unsaved(self, module: nn.Module, keys: Keys) -> None:
        """What a module needs besides its `state_dict()`, most of all if it was built on the meta device."""
        for tensor in (*module.parameters(), *module.buffers()):
            self.targets.add_alias(tensor)
        self.buffers.append(meta_init.unsaved_buffers(module, keys))
        self.buffers.extend(generation.restorers(module, keys, self._index.generation))

    def _object(self, own: Any, access: stateful.Access, node: Node, keys: Keys) -> Apply:
        state = access.get()
        self._objects += 1
        if optimizers.is_optimizer_state(state):
            inner = self._optimizer(state, node, keys, own if isinstance(own, Optimizer) else None)
        elif isinstance(state, Mapping):
            inner = self._mapping(state, node, keys, own)
        else:
            inner = self._match(state, node, keys)
        self._objects -= 1

        def finish() -> Any:
            access.put(inner())
            return own

        return finish

    def _optimizer(self, own: Any, node: Node, keys: Keys, optimizer: Optimizer | None) -> Apply:
        saved, name = self._items(node, keys), name_of(keys)
        require_keys(list(own), list(saved), keys, self._index.path.parent)
        appliers = {
            k: self._match(own.get(k), saved[k], (*keys, k)) for k in saved if k not in ("state", "param_groups")
        }
        fresh = self._fresh(saved["param_groups"], (*keys, "param_groups"))
        candidates = functools.cache(lambda: [optimizer] if optimizer else self._owners.optimizers(own))
        renamed = optimizers.add_tables(own, fresh(), candidates)

        def groups() -> Any:
            optimizers.add_tables(own, loaded := fresh(), candidates)
            return loaded

        appliers["param_groups"] = groups
        optimizers.require_same_groups(own["param_groups"], groups(), name)
        listed = {key for group in own["param_groups"] for key in group["params"]}
        states: dict[Any, Apply] = {}
        absent: list[tuple[Any, Any, Node, StoredTensor, dict[Any, Apply]]] = []
        for key, entry in self._items(saved["state"], (*keys, "state")).items():
            at, key = (*keys, "state", key), renamed.get(key, key)
            if key not in listed:  # another rank's parameter, or state that belongs to none
                if key in own["state"]:
                    states[key] = self._match(own["state"][key], entry, at)
                continue
            present, fields = own["state"].get(key, {}), {}
            optimizers.require_same_fields(present, self._items(entry, at), name_of(at))
            for field, item in self._items(entry, at).items():
                stored = self._stored(item, (*at, field))
                if stored is not None and isinstance(present.get(field), Tensor):
                    fields[field] = self._match(present[field], item, (*at, field))
                elif stored is not None and field != "step":
                    absent.append((key, field, item, stored, fields))
                    fields[field] = dict  # holds its place in the order
                else:
                    fields[field] = self._fresh(item, (*at, field))
            states[key] = functools.partial(_replace, present, fields)
        if absent:  # last, when all the parameters that this load fills are known
            self._deferred.append(lambda: self._make_state(own, absent, keys, optimizer))
        is_filled = not absent and states.keys() == own["state"].keys()
        is_filled = is_filled and not optimizers.differ(own["param_groups"], appliers["param_groups"]())
        waiting = [] if is_filled or self._objects else list(map(weakref.ref, self._owners.optimizers(own)))
        appliers["state"] = functools.partial(_replace, own["state"], states)

        def finish() -> Any:
            copies.expect_optimizer_load([one for ref in waiting if (one := ref()) is not None], name)
            return _replace(own, appliers)

        return finish

    def _make_state(self, own: Any, absent: list[tuple], keys: Keys, optimizer: Optimizer | None) -> None:
        needed = [(key, stored) for key, _, _, stored, _ in absent]
        optimizer = optimizer or optimizers.find(self._owners, own, needed, self.targets.__contains__, name_of(keys))
        parameters = optimizers.parameters_of(optimizer, own) if optimizer else {}
        for key, field, node, stored, fields in absent:
            at, parameter = (*keys, "state", key, field), parameters.get(key)
            if parameter is not None and shards.is_meta(parameter) and parameter not in self.targets:
                raise CheckpointError(f"the parameter of {name_of(at)} is on the meta device. Load the model too.")
            if (
                optimizer
                and parameter is not None
                and (stored.shape == parameter.shape or not optimizers.fits(parameter, stored))
            ):
                fields[field] = self._match(optimizers.empty_state(optimizer, parameter, stored.dtype), node, at)
            else:
                fields[field] = self._fresh(node, at)


def _adapting(model: nn.Module) -> Iterator[str]:
    """The prefixes of the modules that have their own code for loading."""
    for name, module in model.named_modules(remove_duplicate=False):
        if _torch.modules.adapts_loaded_state(module):
            yield f"{name}." if name else ""


def _same(value: Any) -> Any:
    return value


def _replace(own: MutableMapping[Any, Any], appliers: dict[Any, Apply]) -> Any:
    """In place, since the user may hold this dict by another name."""
    loaded = {key: apply() for key, apply in appliers.items()}
    own.clear()
    for key, value in loaded.items():  # a Counter's update would add
        own[key] = value
    return own


def _needs_in_place(value: Any) -> bool:
    """Whether it holds anything that must be filled in place."""
    if isinstance(value, Mapping):
        return optimizers.is_optimizer_state(value) or any(map(_needs_in_place, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_needs_in_place, value))
    return type(value) not in (int, float, str) and (isinstance(value, Tensor) or stateful.access(value) is not None)


def _is_fillable(value: Any) -> bool:
    """Whether it can take its saved value and stay the same object."""
    if isinstance(value, tuple):
        return all(map(_is_fillable, value))
    return isinstance(value, Mapping) or _needs_in_place(value)


def _kind(tag: str, contents: Any) -> str:
    if tag in values.SEQUENCES:
        return f"a {tag} of {len(contents)}"
    if tag == "sparse":
        return f"a sparse tensor of shape {contents[1]}"
    return "a dict" if tag in values.MAPPINGS else "a tensor" if tag in ("tensor", "table") else "a plain value"


def _more(keys: Sequence[Any]) -> str:
    return f" and {len(keys) - 1} more" * (len(keys) > 1)


def require_keys(wanted: list[Any], saved: list[Any], keys: Keys, source: Any) -> None:
    present = set(saved)
    if missing := [key for key in wanted if key not in present]:
        unused = sorted(map(str, present - set(wanted) or present))
        near = difflib.get_close_matches(str(missing[0]), unused, 3, 0)
        names = ", ".join(name_of((*keys, key)) for key in missing[:5]) + _more(missing[4:])
        raise CheckpointError(
            f"{source} has no key {names}. The nearest that it has are {near}. Ask only for what was saved."
        )
