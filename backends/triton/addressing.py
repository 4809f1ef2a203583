"""What the Triton kernels share: finding a row, and reading its mask."""

from __future__ import annotations

from typing import TypeAlias

import triton
import triton.language as tl

from maskops.backends import arguments

Value: TypeAlias = tl.tensor
Record: TypeAlias = tl.tuple
"""One of the named tuples of `maskops.backends.arguments`, or a kernel's own."""

LISTED_ITEMSIZE = tl.constexpr(arguments.LISTED_ITEMSIZE)
LISTED_WORDS = tl.constexpr(arguments.size_of(arguments.Listed) // 8)


@triton.jit
def pointer(address: Value, dtype: tl.constexpr) -> Value:
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def grid_entry() -> Value:
    return tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def clamp_to(value: Value, most: Value) -> Value:
    return tl.minimum(tl.maximum(value, 0), most).to(tl.int32)


@triton.jit
def load_integer(vector: Record, entry: Value) -> Value:
    """From a `Vector` in memory; `entry` is a scalar or a block."""
    address = vector.address + entry * vector.stride
    if vector.itemsize == 8:
        value = tl.load(pointer(address, tl.int64))
    else:
        value = tl.load(pointer(address, tl.int32)).to(tl.int64)
    return value


@triton.jit
def read_index(vector: Record, listed: Record, entry: Value, default: Value) -> Value:
    index = default
    if vector.itemsize == LISTED_ITEMSIZE:
        place = (vector.address + entry).to(tl.int32)
        word = tl.zeros_like(entry)
        for number in tl.static_range(LISTED_WORDS):
            word = tl.where(place >> 2 == number, listed[number], word)
        index = (word >> 16 * (place & 3)).to(tl.int16).to(tl.int64)
    elif vector.itemsize != 0:
        index = load_integer(vector, entry)
    return index


@triton.jit
def bits_between(start: Value, stop: Value, WORDS: tl.constexpr) -> Value:
    """Words whose bits are set at the positions from `start` up to `stop`."""
    at = 32 * tl.arange(0, WORDS)
    from_start = tl.where(start - at < 32, -1 << clamp_to(start - at, 31), 0)
    from_stop = tl.where(stop - at < 32, -1 << clamp_to(stop - at, 31), 0)
    return from_start & ~from_stop


@triton.jit
def forbidden_words(
    mask: Value, word_stride: Value, words: Value, token: Value, start: Value, stop: Value,
    WORDS: tl.constexpr, ALIGNED: tl.constexpr,
) -> Value:  # fmt: skip
    """Bit p is set where token + p is forbidden, for positions from `start` up to `stop`."""
    first_word, index = token >> 5, tl.arange(0, WORDS)
    words_stop = clamp_to(words - first_word, WORDS + 1)
    if ALIGNED:
        allowed = tl.load(pointer(mask, tl.int32) + first_word + index, index < words_stop, other=0)
        forbidden = tl.where(index < stop >> 5, ~allowed, 0)
    else:
        words_start, shift = clamp_to(-first_word, WORDS + 1), (token & 31).to(tl.uint32)
        address = mask + first_word * word_stride + index.to(tl.int64) * word_stride
        exists = (index >= words_start) & (index < words_stop)
        bits = tl.load(pointer(address, tl.uint32), mask=exists, other=0)
        if shift != 0:
            exists = (index + 1 >= words_start) & (index + 1 < words_stop)
            spill = tl.load(pointer(address + word_stride, tl.uint32), mask=exists, other=0)
            bits = (bits >> shift) | (spill << (32 - shift))
        forbidden = ~bits.to(tl.int32, bitcast=True)
        if (start > 0) | (stop < 32 * WORDS):
            forbidden &= bits_between(start, stop, WORDS)
    return forbidden


@triton.jit
def busy_steps(words: Value, STEPS: tl.constexpr) -> Value:
    """Bit s is set where step s has a word other than 0."""
    step = tl.arange(0, words.numel) // (words.numel // STEPS)
    return tl.reduce_or(tl.where(words != 0, 1 << step, 0), 0)
