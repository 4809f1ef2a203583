"""Vector operations for numba, written as LLVM IR so that they serve x86 and Arm alike.

A vector has 32 lanes, one for each bit of a bitmask word. Addresses are plain integers and need no
alignment. `fill` is -inf as one of the `LOGIT_TYPES`, and so also tells the logits' type.
"""

from __future__ import annotations

import math
from itertools import repeat
from typing import Any

from llvmlite import ir
from numba import typeof, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from maskops.backends.arguments import filled

LOGIT_TYPES = {
    "bfloat16": types.uint16,
    "float16": types.int16,
    "float32": types.uint32,
    "float64": types.uint64,
}
SCAN_WORDS = 32
_PREFETCH_BYTES = 4096
_I32, _F32 = ir.IntType(32), ir.FloatType()


class Lanes(types.Type):
    """32 floats, held in vector registers."""

    def __init__(self, scalar: Any) -> None:
        self.scalar = scalar
        super().__init__(f"Lanes({scalar})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, _vector(manager.lookup(lanes.scalar).get_value_type()))


def _vector(element: Any, lanes: int = 32) -> Any:
    return ir.VectorType(element, lanes)


def _constant(element: Any, value: float) -> Any:
    return ir.Constant(_vector(element), [value] * 32)


def _splat(builder: Any, value: Any, lanes: int = 32) -> Any:
    first = builder.insert_element(_vector(value.type, lanes)(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(first, first, _vector(_I32, lanes)([0] * lanes))


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _bits(builder: Any, word: Any) -> Any:
    return builder.bitcast(builder.trunc(word, _I32), _vector(ir.IntType(1)))


def _loader(stored: Any, wide: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = _load(builder, arguments[0], context.get_value_type(stored))
        return context.cast(builder, value, stored, wide)

    return intrinsic(lambda typing, address: (wide(types.int64), emit))


load_word, load_int32, load_int64 = (
    _loader(stored, types.int64) for stored in (types.uint32, types.int32, types.int64)
)
load_float32 = _loader(types.float32, types.float64)


def record_loader(record: Any) -> Any:
    """Reads one of the records of `maskops.backends.arguments` at a pointer of any type."""
    kind = typeof(filled(record, repeat(0)))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.bitcast(arguments[0], context.get_value_type(kind).as_pointer())
        return builder.load(pointer, align=1)

    return intrinsic(lambda typing, pointer: (kind(pointer), emit))


@intrinsic
def as_logit(typing: Any, pointer: Any, bits: Any) -> Any:
    """The low bits of an integer, as the type that `pointer` points to."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[1], types.int64, pointer.dtype)

    return pointer.dtype(pointer, types.int64), emit


@intrinsic
def store(typing: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _store(builder, *arguments)

    return types.void(types.int64, value), emit


@intrinsic
def size_of(typing: Any, fill: Any) -> Any:
    return types.int64(fill), lambda *_: ir.IntType(64)(fill.bitwidth // 8)


@intrinsic
def call_at(typing: Any, address: Any) -> Any:
    """Calls the C function `int f(void)` at `address`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = builder.inttoptr(arguments[0], ir.FunctionType(_I32, []).as_pointer())
        return builder.sext(builder.call(function, []), ir.IntType(64))

    return types.int64(types.int64), emit


@intrinsic
def words_other_than(typing: Any, address: Any, word: Any) -> Any:
    """A bit for each of the `SCAN_WORDS` words at `address`: whether it differs from `word`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = _load(builder, arguments[0], _vector(_I32))
        other = _splat(builder, builder.trunc(arguments[1], _I32))
        flags = builder.bitcast(builder.icmp_unsigned("!=", words, other), _I32)
        return builder.zext(flags, ir.IntType(64))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, bits: builder.ctpop(bits[0])


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return types.int64(types.int64), emit


@intrinsic
def prefetch_lanes(typing: Any, address: Any, fill: Any) -> Any:
    """Asks for the logits that a walk along the row will reach soon. No address can fault."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        for offset in range(_PREFETCH_BYTES, _PREFETCH_BYTES + 4 * fill.bitwidth, 64):
            line = builder.add(arguments[0], arguments[0].type(offset))
            read, every_cache, data = _I32(0), _I32(3), _I32(1)
            builder.call(prefetch, [builder.inttoptr(line, kind.args[0]), read, every_cache, data])

    return types.void(types.int64, fill), emit


@intrinsic
def fill_lanes(typing: Any, address: Any, fill: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        # 32 bytes at a time: without a load before them, 64-byte stores measure slower.
        start, value = arguments
        piece = _splat(builder, value, 256 // fill.bitwidth)
        for offset in range(0, 4 * fill.bitwidth, 32):
            _store(builder, builder.add(start, start.type(offset)), piece)

    return types.void(types.int64, fill), emit


def _blend(builder: Any, address: Any, is_allowed: Any, fill: Any) -> None:
    lanes = is_allowed.type.count
    old = _load(builder, address, _vector(fill.type, lanes))
    # Hidden behind a fence, the load is not fused into a masked store, which some x86 processors
    # run six times slower than a blend.
    builder.fence("acq_rel", "singlethread")
    _store(builder, address, builder.select(is_allowed, old, _splat(builder, fill, lanes)))


@intrinsic
def blend_lanes(typing: Any, address: Any, allowed: Any, fill: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _blend(builder, arguments[0], _bits(builder, arguments[1]), arguments[2])

    return types.void(types.int64, types.int64, fill), emit


@intrinsic
def blend_column(typing: Any, address: Any, words: Any, bit: Any, fill: Any) -> Any:
    """Masks 8 neighbouring logits by this bit of each of the 8 words at the address `words`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start, words_at, place, value = arguments
        flag = _splat(builder, builder.shl(_I32(1), builder.trunc(place, _I32)), 8)
        flags = builder.and_(_load(builder, words_at, _vector(_I32, 8)), flag)
        _blend(builder, start, builder.icmp_unsigned("==", flags, flag), value)

    return types.void(types.int64, types.int64, types.int64, fill), emit


def _widen_half(builder: Any, bits: Any) -> Any:
    """float16 to float32 in integer steps, since not every processor has the instruction."""
    magnitude = builder.and_(bits, _constant(_I32, 0x7FFF))
    moved = builder.shl(magnitude, _constant(_I32, 13))
    is_special = builder.icmp_signed(">=", magnitude, _constant(_I32, 0x7C00))
    bias = builder.select(is_special, _constant(_I32, 224 << 23), _constant(_I32, 112 << 23))
    tiny = builder.fmul(builder.sitofp(magnitude, _vector(_F32)), _constant(_F32, 2.0**-24))
    wide = builder.select(
        builder.icmp_signed("<", magnitude, _constant(_I32, 0x400)),
        builder.bitcast(tiny, _vector(_I32)),
        builder.add(moved, bias),
    )
    return builder.or_(wide, builder.shl(builder.xor(bits, magnitude), _constant(_I32, 16)))


def _as_floats(builder: Any, bits: Any, fill: Any) -> Any:
    if fill.bitwidth == 16:
        bits = builder.zext(bits, _vector(_I32))
        is_half = fill == LOGIT_TYPES["float16"]
        bits = _widen_half(builder, bits) if is_half else builder.shl(bits, _constant(_I32, 16))
    return builder.bitcast(bits, _vector(ir.DoubleType() if fill.bitwidth == 64 else _F32))


def _lanes_for(fill: Any) -> Lanes:
    return Lanes(types.float64 if fill.bitwidth == 64 else types.float32)


@intrinsic
def load_nothing(typing: Any, fill: Any) -> Any:
    """-inf in every lane."""
    return _lanes_for(fill)(fill), lambda _, builder, __, given: _as_floats(
        builder, _splat(builder, given[0]), fill
    )


@intrinsic
def load_lanes(typing: Any, address: Any, allowed: Any, fill: Any) -> Any:
    """32 neighbouring logits as floats, with -inf for those not allowed."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, word, value = arguments
        bits = _load(builder, start, _vector(value.type))
        bits = builder.select(_bits(builder, word), bits, _splat(builder, value))
        return _as_floats(builder, bits, fill)

    return _lanes_for(fill)(types.int64, types.int64, fill), emit


@intrinsic
def gather_lanes(typing: Any, address: Any, stride: Any, allowed: Any, fill: Any) -> Any:
    """As `load_lanes` for any stride, and reading only the allowed logits."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, step, word, value = arguments
        lanes = cgutils.alloca_once_value(builder, _splat(builder, value))
        first = builder.bitcast(lanes, value.type.as_pointer())
        with cgutils.for_range(builder, word.type(32)) as loop:
            is_allowed = builder.trunc(builder.lshr(word, loop.index), ir.IntType(1))
            with builder.if_then(is_allowed):
                source = builder.add(start, builder.mul(step, loop.index))
                builder.store(_load(builder, source, value.type), builder.gep(first, [loop.index]))
        return _as_floats(builder, builder.load(lanes), fill)

    return _lanes_for(fill)(types.int64, types.int64, types.int64, fill), emit


def _larger(builder: Any, left: Any, right: Any) -> Any:
    """One instruction, as it leaves NaN to `has_nan`."""
    return builder.select(builder.fcmp_ordered(">", right, left), right, left)


@intrinsic
def has_nan(typing: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = builder.bitcast(builder.fcmp_unordered("uno", arguments[0], arguments[0]), _I32)
        return builder.icmp_unsigned("!=", flags, _I32(0))

    return types.boolean(lanes), emit


@intrinsic
def lanewise_max(typing: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda context, builder, signature, pair: _larger(builder, *pair)


@intrinsic
def largest_lane(typing: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        largest = _fold(builder, arguments[0], lambda left, right: _larger(builder, left, right))
        return context.cast(builder, largest, lanes.scalar, types.float64)

    return types.float64(lanes), emit


def _fold(builder: Any, vector: Any, combine: Any) -> Any:
    while (half := vector.type.count // 2) >= 1:
        picks = (_vector(_I32, half)(list(range(at, at + half))) for at in (0, half))
        vector = combine(*(builder.shuffle_vector(vector, vector, pick) for pick in picks))
    return builder.extract_element(vector, _I32(0))


@intrinsic
def lane_at(typing: Any, lanes: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(
            builder, builder.extract_element(*arguments), lanes.scalar, types.float64
        )

    return types.float64(lanes, types.int64), emit


@intrinsic
def lanes_ahead(typing: Any, lanes: Any, value: Any, ties: Any) -> Any:
    """A bit for each lane that is above `value`, or equal to it and among the bits of `ties`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, exact, tie_bits = arguments
        rounded = context.cast(builder, exact, types.float64, lanes.scalar)
        above, at_least = (
            builder.zext(builder.bitcast(flags, _I32), tie_bits.type)
            for flags in (
                builder.fcmp_ordered(op, values, _splat(builder, rounded)) for op in (">", ">=")
            )
        )
        # Where rounding has moved the value, lanes that equal the rounded one are no ties.
        back = context.cast(builder, rounded, lanes.scalar, types.float64)
        tie_bits = builder.select(
            builder.fcmp_ordered(">", back, exact), tie_bits.type(-1), tie_bits
        )
        tie_bits = builder.select(
            builder.fcmp_ordered("<", back, exact), tie_bits.type(0), tie_bits
        )
        return builder.or_(above, builder.and_(at_least, tie_bits))

    return types.int64(lanes, types.float64, types.int64), emit


@intrinsic
def lane_weights(typing: Any, lanes: Any, top: Any, scale: Any) -> Any:
    """exp((lane - top) * scale), for a finite `top` that no lane exceeds."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, largest, factor = arguments
        factor = builder.fmul(factor, factor.type(1 / math.log(2)))
        largest, factor = (
            _splat(builder, context.cast(builder, number, types.float64, lanes.scalar))
            for number in (largest, factor)
        )
        power = builder.fmul(builder.fsub(values, largest), factor)
        if lanes.scalar == types.float64:
            power = builder.fptrunc(power, _vector(_F32))
        return _exp2(builder, power)

    return Lanes(types.float32)(lanes, types.float64, types.float64), emit


@intrinsic
def add_lanes(typing: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda context, builder, signature, pair: builder.fadd(*pair)


@intrinsic
def sum_lanes(typing: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(_fold(builder, arguments[0], builder.fadd), ir.DoubleType())

    return types.float64(lanes), emit


def _exp2(builder: Any, power: Any) -> Any:
    """For powers up to 0, within 3e-7; exactly 0 from -127 down."""
    floor = _constant(_F32, -127.0)
    power = builder.select(builder.fcmp_ordered(">", power, floor), power, floor)
    nearest = builder.fptosi(builder.fsub(power, _constant(_F32, 0.5)), _vector(_I32))
    rest = builder.fsub(power, builder.sitofp(nearest, _vector(_F32)))
    series = _constant(_F32, math.log(2) ** 6 / 720)
    for degree in reversed(range(6)):
        term = _constant(_F32, math.log(2) ** degree / math.factorial(degree))
        series = builder.fadd(
            builder.fmul(series, rest, flags=["contract"]), term, flags=["contract"]
        )
    exponent = builder.shl(builder.add(nearest, _constant(_I32, 127)), _constant(_I32, 23))
    return builder.fmul(series, builder.bitcast(exponent, _vector(_F32)))
