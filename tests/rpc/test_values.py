"""What arrives is what was sent."""

import collections
import dataclasses
import functools
import gc
import os
import random
import threading
import warnings

import numpy as np
import pytest
import torch

from oarlock import rpc
from oarlock.rpc import state
from oarlock.rpc.transport import shm
from tests.rpc.jobs import Process, echo, job

pytestmark = pytest.mark.usefixtures("workers")

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)} - QUANTIZED, key=str)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


class Tagged(torch.Tensor):
    pass


def there_and_back(value):
    """The value through the short cut for plain arguments, and through pickle."""
    return rpc.rpc_sync("w1", echo, (value,)), rpc.rpc_async("w1", echo, ([value],)).wait()[0]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("rows", [3, 3000])
def test_every_dtype_keeps_its_bits(rows):
    for dtype in DTYPES:
        raw = torch.randint(0, 2 if dtype == torch.bool else 256, (rows, 16), dtype=torch.uint8)
        for step in (1, 2):
            sent = raw.view(dtype)[::step]
            for got in there_and_back(sent):
                assert (got.dtype, got.shape) == (dtype, sent.shape)
                assert torch.equal(got.view(torch.uint8), raw[::step]), dtype


def test_random_views_arrive_whole():
    chance = random.Random(0)
    for _ in range(60):
        shape = [chance.choice([0, 1, 2, 5, 40]) for _ in range(chance.randrange(4))]
        sent = torch.randn(shape, dtype=chance.choice([torch.float32, torch.bfloat16, torch.complex128]))
        sent = sent.permute(chance.sample(range(len(shape)), len(shape)))
        sent = sent[tuple(slice(chance.randrange(2), None, chance.randint(1, 2)) for _ in shape)]
        sent = chance.choice([sent, sent.conj(), sent.expand(3, *sent.shape)])
        if sent.is_complex() and chance.random() < 0.5:
            sent = sent.conj().imag
        for got in there_and_back(sent):
            torch.testing.assert_close(got, sent, rtol=0, atol=0)
            got.add_(1)  # its memory is its own


def test_containers_keep_their_types_and_their_sharing():
    x = torch.arange(5.0)
    got = rpc.rpc_sync("w1", echo, ({"a": [x, (x, 1)], "b": Pair(Box(x + 1), {2, 3})},))
    assert got["a"][0] is got["a"][1][0]
    assert torch.equal(got["b"].left.content, x + 1)
    assert got["b"].right == {2, 3}
    assert rpc.rpc_sync("w1", same, (x, x))
    assert rpc.rpc_sync("w1", echo, ((1, "\ud800", b"", None, True, 2.5, 1 << 80),))[1::5] == ("\ud800", 1 << 80)
    assert rpc.rpc_sync("w1", echo, (Pair(1, 2),)).left == 1


def same(left, right):
    return left is right


def test_other_kinds_of_tensor():
    dense = torch.eye(4)
    tagged = dense.as_subclass(Tagged)
    tagged.tag = "mine"
    with warnings.catch_warnings(action="ignore"):
        kinds = [
            dense.to_sparse(),
            dense.to_sparse_csr(),
            torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
            torch.nn.Parameter(dense),
            dense.clone().requires_grad_(),
            tagged,
        ]
        for sent in kinds:
            for got in there_and_back(sent):
                assert (type(got), got.layout, got.requires_grad) == (type(sent), sent.layout, sent.requires_grad)
                assert torch.equal(got.dequantize() if got.is_quantized else got.to_dense(), dense)
    assert got.tag == "mine"
    assert rpc.rpc_sync("w1", echo, (torch.empty(2, 3, device="meta"),)).is_meta


def test_a_module_travels():
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(inplace=True)), torch.randn(2, 3)
    torch.testing.assert_close(rpc.rpc_sync("w1", model, (x,)), model(x))


@pytest.mark.parametrize("size", [6, 60_000])
def test_numpy_arrays(size):
    base = np.arange(size).reshape(2, -1)
    records = np.zeros(size, dtype=[("a", "i2"), ("b", "f8")])
    for sent in (base, base.T, base[:, ::2], base[:0], base.astype(">f4"), base.astype("M8[s]"), records):
        got = rpc.rpc_sync("w1", echo, (sent,))
        assert got.dtype == sent.dtype
        assert got.flags.writeable
        np.testing.assert_array_equal(got, sent)
    mixed = rpc.rpc_sync("w1", echo, ([base, torch.ones(size), np.array([{}, 1], object), base + 1],))
    assert (mixed[0].sum(), mixed[1].sum(), mixed[2][0], mixed[3].sum()) == (base.sum(), size, {}, base.sum() + size)


@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter, Tagged])
def test_only_a_slice_travels_and_outside_the_pickle(kind):
    piece = torch.zeros(1 << 22)[1000:3000]
    piece = torch.nn.Parameter(piece) if kind is torch.nn.Parameter else piece.as_subclass(kind)
    _, packet = state.agent().prepare("w1", echo, ([piece],))
    assert [part.nbytes for part in packet.parts] == [8000]
    assert len(packet.body) < 500
    assert rpc.rpc_sync("w1", lambda x: x.untyped_storage().nbytes(), (piece,)) == 8000


@pytest.mark.parametrize("size", [4, 1 << 16, 1 << 20])
def test_a_change_after_the_call_is_not_sent(size):
    tensor, array, futures = torch.zeros(size), np.zeros(size), []
    for _ in range(4):
        futures.append(rpc.rpc_async("w1", lambda t, a: ([t.min(), t.max()], a.max()), (tensor, array)))
        tensor += 1
        array += 1
    assert torch.futures.wait_all(futures) == [([step, step], step) for step in range(4)]


def test_lambdas_closures_and_local_classes():
    weight = torch.tensor([2.0, 3.0])

    class Scale:
        def __call__(self, x):
            return x * weight

    assert rpc.rpc_sync("w1", lambda x: x * weight, (2,)).tolist() == [4, 6]
    assert rpc.rpc_sync("w1", Scale(), (3,)).tolist() == [6, 9]
    assert rpc.rpc_sync("w1", functools.partial(torch.add, weight), (1,), {"alpha": 2}).tolist() == [4, 5]
    assert rpc.rpc_sync("w1", lambda n: lambda x: x + n, (1,))(2) == 3


def test_what_cannot_be_pickled_is_an_immediate_error():
    with pytest.raises(TypeError, match=r"An argument of echo cannot be sent to worker 'w1'.*lock"):
        rpc.rpc_async("w1", echo, ([torch.ones(2), threading.Lock()],))
    with pytest.raises(TypeError, match=r"The result of .*lambda.* cannot be sent.*generator"):
        rpc.rpc_sync("w1", lambda: (i for i in range(3)))
    with pytest.raises(TypeError, match="async_execution"):
        rpc.rpc_sync("w1", lambda: torch.futures.Future())
    assert rpc.rpc_sync("w1", echo, ([torch.ones(2)],))[0].tolist() == [1, 1]


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_what_cannot_be_unpickled_is_reported_on_either_side():
    with pytest.raises(ValueError, match="no number"):
        rpc.rpc_sync("w1", echo, (Unloadable(),))
    with pytest.raises(ValueError, match="unpickling the result of Unloadable from worker 'w1'"):
        rpc.rpc_sync("w1", Unloadable)


def keep_results(to, count):
    """The bytes kept from `count` results, with blocks freed and used again in between."""
    chance, kept = random.Random(1), {}
    for value in range(count):
        size = chance.choice([1 << 12, 1 << 14, 1 << 16])
        make = chance.choice([torch.full, np.full])
        kept[value] = rpc.rpc_sync(to, make, ((size,), value))[1:]
        if value % 5 == 4:
            del kept[chance.choice(list(kept))]
    assert all(x.min() == x.max() == value for value, x in kept.items())
    return sum(x.nbytes for x in kept.values())


def test_kept_results_are_never_overwritten():
    assert keep_results("w1", 30)


def overflow_shared_memory():
    shm.CAPACITY, shm._MAX_LENT = 8 << 20, 4 << 20
    with job(1):
        x = torch.arange(shm.CAPACITY // 8 + 1)
        return rpc.rpc_sync("w0", echo, (x,)).equal(x), keep_results("w0", 200) > 2 * shm.CAPACITY


def test_a_tensor_or_kept_results_larger_than_shared_memory():
    with Process(overflow_shared_memory) as process:
        assert process.outcome() == (True, True)


def test_a_forked_child_has_its_own_copy_of_a_result():
    gc.collect()
    ones = rpc.rpc_sync("w2", torch.ones, (1 << 16,)).numpy()
    (wait, go) = os.pipe()
    if (child := os.fork()) == 0:
        os.read(wait, 1)
        os._exit(0 if (ones == 1).all() and not rpc.is_initialized() else 1)
    del ones
    twos = [rpc.rpc_sync("w2", torch.full, ((1 << 16,), 2.0)) for _ in range(3)]
    os.write(go, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert all(x.sum() == 2 << 16 for x in twos)
    os.close(wait)
    os.close(go)
