"""LLVM intrinsics for the kernels: prefetching, 64-bit hashing, and explicit SIMD loops over a row.

LLVM's own vectoriser pays off from 32 floats or so, and leaves a row of 16 to its scalar loop.
"""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WORD, _HALF_WORD, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_LANES = 8
_intrinsic: Any = intrinsic  # its callers leave out the first parameter


def _declare(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    vector = ir.VectorType(value.type, lanes)(ir.Undefined)
    first = builder.insert_element(vector, value, _HALF_WORD(0))
    return builder.shuffle_vector(first, vector, ir.VectorType(_HALF_WORD, lanes)(None))


def _on_words(emit: Callable[..., Any]) -> Any:
    """Turn `emit(builder, a, b)` into a numba function of two integers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *arguments)

    return intrinsic(lambda typing, a, b: (types.int64(types.int64, types.int64), generate))


@_on_words
def prefetch(builder: Any, address: Any, offset: Any) -> Any:
    pointer = builder.inttoptr(builder.add(address, offset), ir.IntType(8).as_pointer())
    _declare(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _HALF_WORD(0), _HALF_WORD(3), _HALF_WORD(1))
    return _WORD(0)


def _pointer_to(kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return intrinsic(lambda typing, address: (types.CPointer(kind)(types.int64), generate))


floats_at, ints_at, longs_at = map(_pointer_to, (types.float32, types.int32, types.int64))


@_intrinsic
def stream_line(typing: Any, target: Any, source: Any, first: Any) -> Any:
    """Copy 16 floats, the first from an address of its own, to an aligned address without passing through the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = ir.VectorType(_FLOAT, 16)
        to, rest, head = (
            builder.inttoptr(x, k.as_pointer()) for x, k in zip(arguments, (line, line, _FLOAT), strict=True)
        )
        floats = builder.insert_element(builder.load(rest, align=4), builder.load(head), _HALF_WORD(0))
        builder.store(floats, to, 64).set_metadata("nontemporal", builder.module.add_metadata([_HALF_WORD(1)]))
        return _WORD(0)

    return types.int64(types.int64, types.int64, types.int64), generate


@_on_words
def top(builder: Any, value: Any, bits: Any) -> Any:
    """The highest `bits` of a word, as a number that is not negative."""
    return builder.lshr(value, builder.sub(_WORD(64), bits))


@_on_words
def fence(builder: Any, *_: Any) -> Any:
    """Make streamed lines visible to other threads."""
    builder.fence("seq_cst")
    return _WORD(0)


def _mix(builder: Any, value: Any, salt: Any) -> Any:
    value = builder.add(value, salt)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value = builder.mul(builder.xor(value, builder.lshr(value, value.type(shift))), value.type(factor))
    return builder.xor(value, builder.lshr(value, value.type(31)))


mix = _on_words(_mix)
"""SplitMix64's finaliser of the sum: a permutation of the 64-bit integers."""


@_intrinsic
def hashes_within(typing: Any, address: Any, salt: Any, wanted: Any) -> Any:
    """A bit for each of eight words whose hash has its top half in `range(start, stop)`, and `part` under `mask`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.VectorType(_WORD, 8)
        start, stop, mask, part = (_splat(builder, x, 8) for x in cgutils.unpack_tuple(builder, arguments[2]))
        words = builder.load(builder.inttoptr(arguments[0], kind.as_pointer()), align=8)
        hashed = _mix(builder, words, _splat(builder, arguments[1], 8))
        is_in_range = builder.icmp_unsigned(
            "<", builder.sub(builder.lshr(hashed, kind(32)), start), builder.sub(stop, start)
        )
        is_within = builder.and_(is_in_range, builder.icmp_unsigned("==", builder.and_(hashed, mask), part))
        return builder.zext(builder.bitcast(is_within, ir.IntType(8)), _WORD)

    return types.int64(types.int64, types.int64, types.UniTuple(types.int64, 4)), generate


@_on_words
def lowest_bit(builder: Any, value: Any, _: Any) -> Any:
    return builder.cttz(value, ir.IntType(1)(0))


@_on_words
def below(builder: Any, hashed: Any, limit: Any) -> Any:
    """Scale a hash to a number under `limit`, which is under 2**32. Order is kept, so a rehash reads in sequence."""
    return builder.lshr(builder.mul(builder.lshr(hashed, _WORD(32)), limit), _WORD(32))


@_on_words
def first_equal(builder: Any, address: Any, key: Any) -> Any:
    """Which of the eight words at `address` is the first to equal `key`, or 8."""
    words = builder.load(builder.inttoptr(address, ir.VectorType(_WORD, 8).as_pointer()), align=8)
    equal = builder.bitcast(builder.icmp_unsigned("==", words, _splat(builder, key, 8)), ir.IntType(8))
    return builder.zext(builder.cttz(equal, ir.IntType(1)(0)), _WORD)


class Lanes:
    """Some floats of a row, with the arithmetic that a formula needs."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: "Lanes") -> "Lanes":
        return Lanes(self.builder, self.builder.fadd(self.value, other.value))

    def __sub__(self, other: "Lanes") -> "Lanes":
        return Lanes(self.builder, self.builder.fsub(self.value, other.value))

    def __mul__(self, other: "Lanes") -> "Lanes":
        return Lanes(self.builder, self.builder.fmul(self.value, other.value))

    def __truediv__(self, other: "Lanes") -> "Lanes":
        return Lanes(self.builder, self.builder.fdiv(self.value, other.value))

    def sqrt(self) -> "Lanes":
        kind = self.value.type
        return Lanes(self.builder, _declare(self.builder, f"llvm.sqrt.v{kind.count}f32", kind, self.value))

    def if_above(self, limit: "Lanes", then: "Lanes", otherwise: "Lanes") -> "Lanes":
        is_above = self.builder.fcmp_ordered(">", self.value, limit.value)
        return Lanes(self.builder, self.builder.select(is_above, then.value, otherwise.value))


def _sum_lanes(builder: Any, vector: Any) -> Any:
    parts = [builder.extract_element(vector, _HALF_WORD(lane)) for lane in range(vector.type.count)]
    while len(parts) > 1:
        parts = [builder.fadd(a, b) for a, b in zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True)]
    return parts[0]


def along_row(formula: Callable[..., Any]) -> Any:
    """Turn an elementwise formula into `f(width, addresses, scalars)`.

    Its positional parameters are rows, and its keyword-only ones scalars. A tuple that it returns is stored in the
    first rows; if it is declared to return `Lanes`, those are summed, and the sum returned.
    """
    names, is_sum = inspect.getfullargspec(formula).kwonlyargs, formula.__annotations__["return"] is Lanes

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        width, (addresses, scalars) = arguments[0], (cgutils.unpack_tuple(builder, group) for group in arguments[1:])
        whole, total = builder.and_(width, _WORD(-_LANES)), _FLOAT(0)

        def evaluate(lanes: int, column: Any) -> tuple[Any, list[Any]]:
            kind, offset = ir.VectorType(_FLOAT, lanes), builder.mul(column, _WORD(4))
            constants = {n: Lanes(builder, _splat(builder, s, lanes)) for n, s in zip(names, scalars, strict=True)}
            places = [builder.inttoptr(builder.add(address, offset), kind.as_pointer()) for address in addresses]
            return formula(*(Lanes(builder, builder.load(place, align=4)) for place in places), **constants), places

        def store(results: Any, places: list[Any]) -> None:
            for result, place in zip(results, places, strict=False):
                builder.store(result.value, place, align=4)

        if is_sum:
            for lanes, start, stop in ((_LANES, _WORD(0), whole), (1, whole, width)):
                sums = cgutils.alloca_once_value(builder, ir.VectorType(_FLOAT, lanes)(None))
                with cgutils.for_range_slice(builder, start, stop, _WORD(lanes)) as (column, _):
                    builder.store(builder.fadd(builder.load(sums), evaluate(lanes, column)[0].value), sums)
                total = builder.fadd(total, _sum_lanes(builder, builder.load(sums)))
            return total
        with builder.if_else(builder.icmp_signed("<", width, _WORD(_LANES))) as (short, long):
            with short, cgutils.for_range_slice(builder, _WORD(0), width, _WORD(1)) as (column, _):
                store(*evaluate(1, column))
            with long:
                # The last lanes may overlap those before them, so they are read before any are written.
                last = builder.sub(width, _WORD(_LANES))
                ending = evaluate(_LANES, last)
                with cgutils.for_range_slice(builder, _WORD(0), last, _WORD(_LANES)) as (column, _):
                    store(*evaluate(_LANES, column))
                store(*ending)
        return total

    rows = types.UniTuple(types.int64, formula.__code__.co_argcount)
    constants = types.UniTuple(types.float32, len(names)) if names else types.Tuple(())
    return intrinsic(lambda typing, width, addresses, scalars: (types.float32(types.int64, rows, constants), generate))
