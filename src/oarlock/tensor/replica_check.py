"""Check that values which count as replicated really are the same on every rank, or make them so."""

import functools
import random
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.comm.world import current
from oarlock.errors import CommError
from oarlock.layout import Layout, Mesh, Replicate

_LARGEST_TYPED_SEED = 2**32
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def checksum_of(tensor: Tensor) -> str:
    if tensor.is_nested or tensor.layout in _SPARSE_LAYOUTS:
        with _torch.dispatch.unobserved():
            return f"{tensor.layout} of {', '.join(map(checksum_of, _dense_parts(tensor.detach())))}"
    text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    valueless = tensor.is_meta or _torch.compiler.is_fake(tensor) or _torch.dispatch.is_withheld(tensor)
    if valueless or tensor.is_quantized or tensor.numel() == 0:
        return text
    with _torch.dispatch.unobserved():
        dense = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous()
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    return f"{text} with checksum {zlib.crc32(data.data):08x}"


def _dense_parts(tensor: Tensor) -> Sequence[Tensor]:
    """A graph's adjacency matrix may be far too large to make dense."""
    if tensor.is_nested:
        return tensor.unbind()
    shape = torch.tensor(tensor.shape, device="cpu")
    if tensor.is_meta:
        return [shape]
    entries = tensor.to_sparse_coo().coalesce()
    return [shape, entries.indices(), entries.values()]


def differences(mesh: Mesh, own: Mapping[str, str], layouts: Mapping[str, Layout] | None = None) -> str | None:
    """The first of these descriptions on which two ranks disagree, as the same sentence on every rank.

    One that has a layout is compared only among the ranks that hold copies of one shard.
    """
    if len(mesh.ranks) == 1 or comm.rank() not in mesh.ranks:
        return None
    everyone = dict(zip(mesh.ranks, comm.group_of(mesh.ranks).gather_json(dict(own)), strict=True))
    for name in dict.fromkeys(name for theirs in everyone.values() for name in theirs):
        placements = layouts[name].placements if layouts and name in layouts else ()
        firsts: dict[tuple, int] = {}
        for rank, theirs in everyone.items():
            position = zip(mesh.coordinate(rank) or (), placements, strict=False)
            first = firsts.setdefault(tuple(i for i, p in position if not isinstance(p, Replicate)), rank)
            one, other = everyone[first].get(name, "absent"), theirs.get(name, "absent")
            if one != other:
                return f"{name} differs between ranks: it is {one} on rank {first}, and {other} on rank {rank}"
    return None


def require_same(mesh: Mesh, own: Mapping[str, str], fix: str, layouts: Mapping[str, Layout] | None = None) -> None:
    if problem := differences(mesh, own, layouts):
        raise CommError(f"{problem}. {fix}")


def default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


@functools.cache
def share_unseeded_generator() -> None:
    """Give ranks that never called `manual_seed` one generator state, so that `torch.randn` agrees from here on.

    Torch does not say whether it was seeded, but the seeds that it picks are far larger than those that people type.
    """
    seed = torch.initial_seed()
    if seed >= _LARGEST_TYPED_SEED and (job := current().job) is not None:
        # Through the store, where the first offer wins, since a collective would wait for ranks that make no mesh.
        offer = f"{seed} {torch.get_rng_state().numpy().tobytes().hex()}"
        first_seed, state = job.store.compare_set("unseeded generator", "", offer).decode().split()
        if int(first_seed) != seed:
            torch.set_rng_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))


def share_random_state(mesh: Mesh, generators: Sequence[torch.Generator] = ()) -> None:
    """Give every rank of the mesh the first one's state of torch's, NumPy's and Python's generators, and of these."""
    if len(mesh.ranks) == 1 or comm.rank() not in mesh.ranks:
        return
    group, generators = comm.group_of(mesh.ranks), [torch.default_generator, *generators]
    if torch.cuda.is_initialized():
        generators.append(default_generator(torch.device("cuda")))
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
