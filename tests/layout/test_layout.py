import itertools
import random

import pytest
import torch

from oarlock.errors import LayoutError, MeshError
from oarlock.layout import DistAttr, Layout, Mesh, Partial, Replicate, Shard, find_route

SQUARE = Mesh([[0, 1], [2, 3]], ["dp", "tp"])


def chunked(positions, shard, parts, index):
    """The definition of Shard, by torch.chunk."""
    pieces = positions.view(shard.groups, -1, shard.unit).chunk(parts, dim=1) if len(positions) else ()
    return pieces[index].flatten() if index < len(pieces) else positions[:0]


def test_indices_follow_torch_chunk_also_when_nested():
    rng, checked = random.Random(0), 0
    for _ in range(600):
        sizes = rng.randint(1, 4), rng.randint(1, 3)
        mesh = Mesh(torch.arange(sizes[0] * sizes[1]).view(sizes))
        shards = tuple(Shard(0, rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 4])) for _ in sizes)
        layout = Layout(mesh, (rng.randint(0, 8) * 6,), shards, tuple(rng.sample([0, 1], 2)))
        if layout.misfit():
            continue
        checked += 1
        lengths = []
        for at in itertools.product(*map(range, sizes)):
            want = torch.arange(layout.shape[0])
            for axis in layout.order:
                want = chunked(want, shards[axis], sizes[axis], at[axis])
            assert layout.indices(0, at).tolist() == want.tolist()
            assert layout.local_shape(at) == want.shape
            lengths.append(len(want))
        assert layout.has_empty_shard == (0 in lengths and layout.shape[0] > 0)
    assert checked > 200


def test_shards_have_one_canonical_form_exactly_when_their_pieces_are_equal():
    for size, parts in itertools.product([6, 12, 18, 24, 30], [2, 3, 4]):
        forms = {}
        for shard in (Shard(0, g, u) for g in range(1, size + 1) for u in range(1, size + 1) if size % (g * u) == 0):
            canonical = shard.canonical(size, parts)
            pieces = [
                [chunked(torch.arange(size), s, parts, i).tolist() for i in range(parts)] for s in (shard, canonical)
            ]
            assert pieces[0] == pieces[1]
            assert forms.setdefault(str(pieces[0]), canonical) == canonical


@pytest.mark.parametrize(
    ("source", "target", "steps"),
    [
        ([Shard(0), Replicate()], [Shard(1), Replicate()], ["all_to_all"]),
        ([Partial(), Replicate()], [Shard(1), Replicate()], ["reduce_scatter"]),
        ([Partial(), Replicate()], [Replicate(), Shard(0)], ["keep_shard", "all_reduce"]),
        ([Shard(0), Partial()], [Replicate(), Replicate()], ["all_reduce", "all_gather"]),
        ([Shard(0), Shard(0)], [Shard(0), Replicate()], ["all_gather"]),
        ([Shard(0), Replicate()], [Partial(), Replicate()], ["pad_shard"]),
        ([Shard(0, unit=8), Replicate()], [Shard(0), Replicate()], []),
        ([Shard(0, groups=2), Replicate()], [Shard(0), Replicate()], ["all_to_all"]),
    ],
)
def test_the_cheapest_route(source, target, steps):
    route = find_route(*(Layout.parse(SQUARE, (64, 64), placements) for placements in (source, target)))
    assert [step.kind for step in route.steps] == steps


def test_a_mesh_describes_itself_and_its_parts():
    mesh = Mesh([[[7, 6], [5, 4]], [[3, 2], [1, 0]]], ["a", "b", "c"])
    assert (mesh.shape, mesh.ndim, mesh.dim_names) == ((2, 2, 2), 3, ["a", "b", "c"])
    assert mesh.process_ids == [7, 6, 5, 4, 3, 2, 1, 0]
    assert mesh.submesh(["b"], 2) == Mesh([2, 0], ["b"])
    assert mesh.submesh(["c", "a"], 4) == Mesh([[5, 1], [4, 0]], ["c", "a"])


def test_dist_attr_gives_both_views_of_a_layout():
    attr = DistAttr(SQUARE, sharding_specs=["tp", None, "dp"])
    assert (attr.process_mesh, attr.dims_mapping, attr.placements) == (SQUARE, [1, -1, 0], [Shard(2), Shard(0)])
    assert DistAttr.of(Layout.parse(SQUARE, (2, 2, 2), attr.placements)) == attr


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: Mesh([0, 1, 1]), MeshError, "repeats rank 1"),
        (lambda: Mesh([0, -2]), MeshError, "rank -2"),
        (lambda: Mesh([[0, 1], [2]]), MeshError, "rectangular"),
        (lambda: Mesh([]), MeshError, "list of integer ranks"),
        (lambda: Mesh([0.5, 1]), MeshError, "list of integer ranks"),
        (lambda: Mesh([0, 1], ["a", "b"]), MeshError, "Give 1 different"),
        (lambda: SQUARE.submesh(["pp"], 0), MeshError, r"no dimension 'pp'.*\['dp', 'tp'\]"),
        (lambda: SQUARE.submesh(["dp"], 9), MeshError, "rank 9 is outside"),
        (lambda: Layout.parse(SQUARE, (4,), [Shard(0)]), LayoutError, "got 1 placements.*2 dimensions"),
        (lambda: Layout.parse(SQUARE, (4,), [Replicate()] * 3), LayoutError, "got 3 placements"),
        (lambda: Layout.parse(SQUARE, (4,), {"dp": Shard(1)}), LayoutError, r"Shard\(1\).*from -1 to 0"),
        (lambda: Layout.parse(SQUARE, (), {"dp": Shard(0)}), LayoutError, "for a scalar"),
        (lambda: Layout.parse(SQUARE, (4,), {"dp": Shard(0, groups=3)}), LayoutError, "no multiple"),
        (lambda: Layout.parse(SQUARE, (4,), [Replicate, Replicate]), LayoutError, "not a list of placements"),
        (lambda: Layout.parse(SQUARE, (4,), [Partial(), Partial("max")]), LayoutError, "one reduction"),
        (lambda: DistAttr(SQUARE, ["dp", "dp"]), LayoutError, "repeats"),
        (lambda: Shard(0, unit=0), LayoutError, "1 or more"),
        (lambda: Shard("0"), LayoutError, "integer"),
        (lambda: Partial("mean"), LayoutError, "'avg'"),
    ],
)
def test_bad_input_names_the_value_and_the_fix(make, error, text):
    with pytest.raises(error, match=text):
        make()
