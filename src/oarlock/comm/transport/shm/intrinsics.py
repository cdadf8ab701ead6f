"""What the kernel needs and numba lacks: raw addresses, ordered loads and stores, C calls and vector reductions."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from oarlock.comm.transport.shm.protocol import KINDS, VECTOR

_WORD, _HALF_WORD = ir.IntType(64), ir.IntType(32)
_ELEMENTS = {
    "float32": (ir.FloatType(), 4),
    "float64": (ir.DoubleType(), 8),
    "bfloat16": (ir.IntType(16), 2),
    "int32": (_HALF_WORD, 4),
    "int64": (_WORD, 8),
}


def _on_words(count: int, result: Any = types.int64) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *words)` into a numba function of one tuple of `count` integers."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = emit(builder, *cgutils.unpack_tuple(builder, arguments[0]))
            return _WORD(0) if value is None else value

        return intrinsic(lambda typing, words: (result(types.UniTuple(types.int64, count)), generate))

    return decorate


def _call(builder: Any, name: str, *arguments: Any, variadic: bool = False) -> Any:
    # Integers and pointers travel in the same registers on both supported processors.
    kind = ir.FunctionType(_WORD, [_WORD] * (1 if variadic else len(arguments)), var_arg=variadic)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@_on_words(1, types.CPointer(types.int64))
def words_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _WORD.as_pointer())


# Sequential consistency, beyond acquire and release, keeps a wake-up from being lost: a sleeper raises its flag and
# then reads the stamp, while a poster writes the stamp and then reads the flag.
@_on_words(1)
def load_ordered(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, _WORD.as_pointer()), "seq_cst", 8)


@_on_words(2)
def store_ordered(builder: Any, address: Any, value: Any) -> None:
    builder.atomic_rmw("xchg", builder.inttoptr(address, _WORD.as_pointer()), value, "seq_cst")


@_on_words(3)
def memmove(builder: Any, target: Any, source: Any, size: Any) -> None:
    _call(builder, "memmove", target, source, size)


@_on_words(2)
def clock_gettime(builder: Any, clock: Any, target: Any) -> None:
    _call(builder, "clock_gettime", clock, target)


@_on_words(1)
def sched_yield(builder: Any, _: Any) -> None:
    _call(builder, "sched_yield")


@_on_words(5)
def syscall(builder: Any, *arguments: Any) -> None:
    _call(builder, "syscall", *arguments, variadic=True)


def _combine(builder: Any, op: str, left: Any, right: Any) -> Any:
    floating = not isinstance(left.type.element, ir.IntType)
    if op == "sum":
        return (builder.fadd if floating else builder.add)(left, right)
    if op == "prod":
        return (builder.fmul if floating else builder.mul)(left, right)
    relation = ">" if op == "max" else "<"
    if not floating:
        return builder.select(builder.icmp_signed(relation, left, right), left, right)
    keep = builder.or_(builder.fcmp_ordered(relation, left, right), builder.fcmp_unordered("uno", left, left))
    return builder.select(keep, left, right)


def _from_bfloat16(builder: Any, value: Any) -> Any:
    bits = ir.VectorType(_HALF_WORD, value.type.count)
    return builder.bitcast(builder.shl(builder.zext(value, bits), bits(16)), ir.VectorType(ir.FloatType(), bits.count))


def _to_bfloat16(builder: Any, value: Any) -> Any:
    """Round to the nearest, ties to even, as torch does."""
    bits = ir.VectorType(_HALF_WORD, value.type.count)
    raw = builder.bitcast(value, bits)
    bias = builder.add(builder.and_(builder.lshr(raw, bits(16)), bits(1)), bits(0x7FFF))
    rounded = builder.lshr(builder.add(raw, bias), bits(16))
    kept = builder.select(builder.fcmp_unordered("uno", value, value), bits(0x7FC0), rounded)
    return builder.trunc(kept, ir.VectorType(ir.IntType(16), bits.count))


def _emit_fold(builder: Any, dtype: str, op: str, *arguments: Any) -> None:
    target, source, stride, members, vectors = arguments
    element, width = _ELEMENTS[dtype]
    pointer = ir.VectorType(element, VECTOR // width).as_pointer()

    def load(address: Any) -> Any:
        value = builder.load(builder.inttoptr(address, pointer), align=1)
        return _from_bfloat16(builder, value) if dtype == "bfloat16" else value

    with cgutils.for_range(builder, vectors) as vector:
        offset = builder.mul(vector.index, _WORD(VECTOR))
        first = builder.add(source, offset)
        total = cgutils.alloca_once_value(builder, _combine(builder, op, load(first), load(builder.add(first, stride))))
        with cgutils.for_range(builder, members, start=_WORD(2)) as member:
            value = load(builder.add(first, builder.mul(member.index, stride)))
            builder.store(_combine(builder, op, builder.load(total), value), total)
        result = _to_bfloat16(builder, builder.load(total)) if dtype == "bfloat16" else builder.load(total)
        builder.store(result, builder.inttoptr(builder.add(target, offset), pointer), align=1)


@_on_words(6)
def fold_vectors(builder: Any, kind: Any, *arguments: Any) -> None:
    """(kind, target, source, stride, members, vectors): reduce, in order, `members` runs that lie `stride` apart."""
    end = builder.append_basic_block("folded")
    switch = builder.switch(kind, end)
    for number, (dtype, op) in enumerate(KINDS):
        block = builder.append_basic_block(f"{op}_{dtype}")
        switch.add_case(_WORD(number), block)
        builder.position_at_end(block)
        _emit_fold(builder, dtype, op, *arguments)
        builder.branch(end)
    builder.position_at_end(end)
