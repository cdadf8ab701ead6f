"""Keep the ranks' random generators in step, and seed a GPU's kernels so that replicas agree and shards differ."""

import contextlib
import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from oarlock import _torch, comm
from oarlock._torch.accelerator import when_started
from oarlock.comm import world
from oarlock.layout import Layout, Mesh, Shard

_LARGEST_TYPED_SEED = 2**32
_STRIDE = 4  # Philox makes four numbers at a time, and takes no other offset


@functools.cache
def share_unseeded_generator() -> None:
    """Give ranks that never called `manual_seed` one generator state, so that `torch.randn` agrees from here on.

    Torch does not say whether it was seeded, but the seeds that it picks are far larger than those that people type.
    """
    if world.current().job is not None:
        _share_if_unseeded(torch.default_generator)
        when_started(lambda: _share_if_unseeded(_torch.devices.current_generator()))


def _share_if_unseeded(generator: torch.Generator) -> None:
    seed = generator.initial_seed()
    if seed >= _LARGEST_TYPED_SEED and (job := world.current().job) is not None:
        # Through the store, where the first offer wins, since a collective would wait for ranks that make no mesh.
        with _torch.dispatch.unobserved():
            offer = f"{seed} {generator.get_state().numpy().tobytes().hex()}"
            first, state = job.store.compare_set(f"unseeded {generator.device.type}", "", offer).decode().split()
            if int(first) != seed:
                generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))


def is_seeded_by_rank(mesh: Mesh) -> bool:
    """Whether the program gave the mesh's ranks different seeds, for torch or for NumPy. All of them must ask."""
    if len(mesh.ranks) == 1 or comm.rank() not in mesh.ranks:
        return False
    seed, bits = torch.initial_seed(), np.random.get_bit_generator()  # type: ignore[attr-defined]
    # `np.random.seed` drops the sequence that an unseeded generator has.
    numpy_seed = None if bits.seed_seq else xxhash.xxh3_64_intdigest(np.random.get_state()[1])  # type: ignore
    everyone = comm.group_of(mesh.ranks).gather_json([seed if seed < _LARGEST_TYPED_SEED else None, numpy_seed])
    return any(None not in seeds and len(set(seeds)) > 1 for seeds in zip(*everyone, strict=True))


def share_random_state(mesh: Mesh, generators: Sequence[torch.Generator] = ()) -> None:
    """Give every rank of the mesh the first one's state of torch's, NumPy's and Python's generators, and of these."""
    if len(mesh.ranks) == 1 or comm.rank() not in mesh.ranks:
        return
    group, generators = comm.group_of(mesh.ranks), [*generators, *_torch.devices.generators_in_use()]
    numpy_state: Any = np.random.get_state()
    own = [
        [generator.get_state().numpy().tobytes().hex() for generator in generators],
        [numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]],
        random.getstate(),
    ]
    torch_states, numpy_state, (version, words, gauss) = group.gather_json(own if group.index == 0 else None)[0]
    for generator, state in zip(generators, torch_states, strict=False):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    np.random.set_state(tuple(numpy_state))
    random.setstate((version, tuple(words), gauss))


@functools.cache
def draws_alike(mesh: Mesh, device: torch.device) -> bool:
    """A kernel deals its numbers out by the count of its GPU's processors. All ranks of the mesh must ask."""
    if comm.rank() not in mesh.ranks or len(mesh.ranks) == 1:
        return True
    card = _torch.devices.properties(device)
    kinds = comm.group_of(mesh.ranks).gather_json(f"{card.name} {getattr(card, 'multi_processor_count', '')}")
    return len(set(kinds)) == 1


world.on_change.append(draws_alike.cache_clear)


def skip_draw(device: torch.device) -> None:
    """Keep step with ranks that are in `seeded_by_shard`."""
    generator = _torch.devices.default_generator(device)
    generator.set_offset(generator.get_offset() + _STRIDE)


@contextlib.contextmanager
def seeded_by_shard(layout: Layout, device: torch.device) -> Iterator[None]:
    """Afterwards the generator has moved on by one step, whatever the shard's size. Its state is on the host."""
    mesh, generator = layout.mesh, _torch.devices.default_generator(device)
    seed, offset = generator.initial_seed(), generator.get_offset()
    coordinate = mesh.coordinate(comm.rank()) or ()
    copies = [axis for axis, placement in enumerate(layout.placements) if not isinstance(placement, Shard)]
    # Python's hash of a tuple of numbers is xxHash, and the same in every process.
    own = hash((seed, offset, *(0 if axis in copies else at for axis, at in enumerate(coordinate))))
    if copies and len(ranks := mesh.submesh(copies, comm.rank()).ranks) > 1:
        own = comm.group_of(ranks).gather_json(own, "a random draw")[0]  # even if they were seeded differently
    generator.manual_seed(own % 2**63)
    try:
        yield
    finally:
        generator.manual_seed(seed).set_offset(offset + _STRIDE)
