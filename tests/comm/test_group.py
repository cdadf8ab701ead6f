"""Group methods against the same arithmetic in one process."""

import functools
import os
import random

import pytest
import torch

from oarlock import comm
from oarlock.errors import CommError

DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.complex128),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
]
COMBINE = {"sum": torch.add, "avg": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}


def everyone():
    return comm.group_of(tuple(range(comm.world_size())))


def sample(seed, shape, dtype=torch.float32):
    """Eighths, whose sums and products do not depend on their order."""
    generator = torch.Generator().manual_seed(seed)
    whole = torch.randint(-40, 40, (2, *shape), generator=generator)
    if dtype.is_complex:
        return torch.complex(whole[0] / 8, whole[1] / 8).to(dtype)
    return whole[0] > 0 if dtype == torch.bool else (whole[0] / 8 if dtype.is_floating_point else whole[0]).to(dtype)


def reduced(tensors, op):
    dtype = tensors[0].dtype
    total = functools.reduce(COMBINE[op], [t.float() if dtype in (torch.half, torch.bfloat16) else t for t in tensors])
    return (total / len(tensors) if op == "avg" else total).to(dtype)


def strided(tensor):
    """The same values with gaps between them."""
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.ranks(1, 2, 3)
def test_every_dtype_and_reduction(world):
    group = everyone()
    for dtype in DTYPES:
        for op in COMBINE:
            values = [sample(rank, (world, 37), dtype) for rank in range(world)]
            mine = values[group.index]
            if (op == "avg" and not (dtype.is_floating_point or dtype.is_complex)) or (
                op in ("max", "min") and dtype.is_complex
            ):
                with pytest.raises(CommError, match=r"average|complex"):
                    group.summed(mine, op)
                continue
            want = reduced(values, op)
            check = torch.testing.assert_close if op == "avg" and dtype.is_complex else same
            check(group.summed(mine, op), want)
            same(mine, sample(group.index, (world, 37), dtype))
            out = torch.empty(37, dtype=dtype)
            group.reduce_scatter_into(out, mine.unbind(), op)
            check(out, want[group.index])
            pieces = [mine[0, :5].clone(), mine[0, 5:].clone()]
            group.all_reduce_many_(pieces, op)
            check(torch.cat(pieces), want[0])


@pytest.mark.ranks(2, 3, 4)
def test_sizes_around_every_boundary(world):
    group = everyone()
    for count in (0, 1, 15, 16, 17, 8191, 8192, 8193, 65535, 65536, 65537, 200_001):
        values = [sample(rank, (count,)) for rank in range(world)]
        same(group.summed(values[group.index]), reduced(values, "sum"))
        pieces = [piece.clone() for piece in values[group.index].tensor_split([count // 7, count // 7, count // 2])]
        group.all_reduce_many_(pieces)
        same(torch.cat(pieces), reduced(values, "sum"))
        copy = values[group.index].clone()
        group.broadcast_(copy, world - 1)
        same(copy, values[-1])


@pytest.mark.ranks(1, 2, 3)
def test_random_uneven_strided_pieces(world):
    chooser = random.Random(0)
    for _ in range(20):
        group = comm.group_of(tuple(chooser.sample(range(world), world)))
        me, dtype = group.index, chooser.choice(DTYPES)
        into, out_of = (chooser.choice([torch.clone, strided]) for _ in range(2))
        counts = [[chooser.choice([0, 1, 7, 300, 70_001]) for _ in range(world)] for _ in range(world)]
        sent = [[sample(10 * i + j, (counts[i][j],), dtype) for j in range(world)] for i in range(world)]

        outs = [out_of(torch.zeros_like(sent[i][me])) for i in range(world)]
        group.all_to_all_into(outs, [into(piece) for piece in sent[me]])
        same(outs, [sent[i][me] for i in range(world)])

        outs = [out_of(torch.zeros_like(sent[i][0])) for i in range(world)]
        group.all_gather_into(outs, into(sent[me][0]))
        same(outs, [sent[i][0] for i in range(world)])

        ins = [[sample(10 * i + j, (counts[0][j],), dtype) for j in range(world)] for i in range(world)]
        out = out_of(torch.zeros_like(ins[0][me]))
        group.reduce_scatter_into(out, [into(piece) for piece in ins[me]])
        same(out, reduced([ins[i][me] for i in range(world)], "sum"))


@pytest.mark.ranks(3)
def test_rounded_sums_have_the_same_bits_on_every_rank(world):
    group = everyone()
    for count in (100, 100_000):
        total = group.summed(torch.randn(count, generator=torch.Generator().manual_seed(group.index)))
        totals = [torch.empty(count) for _ in range(world)]
        group.all_gather_into(totals, total)
        same(totals, [total] * world)


@pytest.mark.ranks(3)
def test_half_types_accumulate_in_float32(world):
    for dtype, big in ((torch.float16, 2048.0), (torch.bfloat16, 256.0)):
        total = everyone().summed(torch.full((70,), [big, 1.0, 1.0][comm.rank()], dtype=dtype))
        assert total.tolist() == [big + 2] * 70
    assert everyone().summed(torch.tensor(60000.0, dtype=torch.half), "avg").item() == 60000


@pytest.mark.ranks(2, 3)
def test_nan_wins_max_and_min_from_any_rank(world):
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        values = [torch.full((world + 1,), rank + 1.0, dtype=dtype) for rank in range(world)]
        for rank in range(world):
            values[rank][rank] = torch.nan
        for op in ("max", "min", "sum"):
            same(everyone().summed(values[comm.rank()], op), reduced(values, op))


@pytest.mark.ranks(1, 2)
def test_lazy_conjugates_and_negations_are_resolved(world):
    value = sample(0, (1,), torch.complex64)
    same(everyone().summed(value.conj()), value.conj() * world)
    same(everyone().summed(value.conj().imag), -value.imag * world)


@pytest.mark.ranks(1, 2)
def test_any_grad_mode(world):
    group = everyone()
    with torch.inference_mode():
        frozen = [torch.ones(4, 2), torch.ones(4, 2)]
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        for tensor in (torch.ones(4, 2, requires_grad=True), torch.ones(2, 4, requires_grad=True).t(), *frozen):
            with mode():
                total = group.summed(tensor)
                group.all_reduce_(tensor, "avg")
                group.all_reduce_(tensor[:, 0], "max")
                group.broadcast_(tensor, 0)
                group.all_gather_into([tensor] * world, torch.ones(4, 2))
                group.reduce_scatter_into(tensor, [torch.ones(4, 2)] * world, "max")
            assert total.is_contiguous() and not total.requires_grad
            assert total.tolist() == [[world, world]] * 4 and tensor.tolist() == [[1, 1]] * 4


@pytest.mark.ranks(2)
def test_outputs_may_overlap_inputs(world):
    group, count = everyone(), 200_000
    values = [sample(rank, (2 * count,)) for rank in range(world)]
    buffer = values[group.index].clone()
    group.all_gather_into(buffer.chunk(2), buffer[1000 : 1000 + count])
    same(buffer, torch.cat([value[1000 : 1000 + count] for value in values]))
    buffer = values[group.index].clone()
    group.all_reduce_many_([buffer, buffer])
    same(buffer, reduced(values, "sum"))


@pytest.mark.ranks(1, 3)
def test_json_of_any_size(world):
    for length in (0, 500, 300_000):
        values = [{"text": "é" * (length * rank), "rank": rank} for rank in range(world)]
        assert everyone().gather_json(values[comm.rank()]) == values


@pytest.mark.ranks(4)
def test_groups_need_only_their_members(world):
    for ranks in ((2, 0), (3, 1), (1, 2, 3), (0, 3)):
        if comm.rank() in ranks:
            group = comm.group_of(ranks)
            assert group.gather_json(comm.rank()) == list(ranks)
            assert group.transport == ("gloo" if os.environ.get("OARLOCK_TRANSPORT") == "gloo" else "shared memory")


@pytest.mark.ranks(2)
def test_record_nests_and_skips_what_is_not_traffic(world):
    group, tensor = everyone(), torch.ones(3)
    with comm.record() as outer:
        group.summed(tensor)
        with comm.record() as inner:
            group.all_gather_into([torch.empty(3), torch.empty(3)], tensor)
            comm.note_fallback("sort")
        group.gather_json(1)
        comm.group_of((comm.rank(),)).summed(tensor)
        with comm.unrecorded():
            group.barrier()
    group.barrier()
    assert [(c.op, c.nbytes, c.ranks) for c in outer.collectives] == [
        ("all_reduce", 12, (0, 1)),
        ("all_gather", 12, (0, 1)),
    ]
    assert [c.op for c in inner.collectives] == ["all_gather"]
    assert outer.fallbacks == inner.fallbacks == ["sort"]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("offset", [None, 0, 7, 100_000])
def test_large_uneven_pieces_may_overlap(world, offset):
    group, sizes = comm.group_of(tuple(range(world))), [100_000, 120_001, 0][:world]
    values = [torch.arange(sum(sizes), dtype=torch.float64) * (member + 1) for member in range(world)]
    size = sizes[group.index]

    def inside(whole):
        return whole.new_empty(size) if offset is None else whole[offset : offset + size]

    whole = torch.zeros_like(values[0])
    group.all_gather_into(whole.split(sizes), inside(whole).copy_(values[0].split(sizes)[group.index]))
    assert torch.equal(whole, values[0])
    whole = values[group.index].clone()
    group.reduce_scatter_into(out := inside(whole), whole.split(sizes))
    assert torch.equal(out, sum(values).split(sizes)[group.index])
