"""What both CPU kernels share: their call's header, and reading a row of the bitmask."""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import njit

from maskops.backends.arguments import MaskArguments, Vector
from maskops.backends.cpu_numba.vectors import (
    SCAN_WORDS,
    call_at,
    load_int32,
    load_int64,
    load_word,
    words_other_than,
)

ALL = 0xFFFF_FFFF
SCAN_COLUMNS = 32 * SCAN_WORDS

_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inlined = njit(forceinline=True, error_model="numpy", **_OPTIONS)
function = njit(error_model="numpy", **_OPTIONS)


class Share(NamedTuple):
    """A kernel works through the entries from `start` up to `stop`. It returns the next one early,
    once it has touched more than `budget` logits, so that the caller can bring in more threads."""

    budget: int
    start: int
    stop: int
    thread_number: int
    """0, or the address of OpenMP's function. The kernel then takes only its thread's part."""
    team_size: int


class Mask(NamedTuple):
    """One row of the bitmask."""

    address: int
    word_stride: int
    words: int
    vocab_offset: int


@inlined
def own_entries(share: Share) -> tuple[int, int]:
    """Cut as torch cuts a batch, so that each thread finds its rows in its own cache."""
    if not share.thread_number:
        return share.start, share.stop
    thread, threads = call_at(share.thread_number), call_at(share.team_size)
    return max(share.start, share.stop * thread // threads), share.stop * (thread + 1) // threads


@inlined
def read_integer(vector: Vector, entry: int, absent: int) -> int:
    if vector.itemsize == 0:
        return absent
    address = vector.address + entry * vector.stride
    return load_int64(address) if vector.itemsize == 8 else load_int32(address)


@inlined
def open_mask(call: MaskArguments, mask_row: int) -> Mask:
    geometry = call.geometry
    address = call.arrays.bitmask + mask_row * geometry.mask_row_stride
    return Mask(address, geometry.word_stride, geometry.words, geometry.vocab_offset)


@inlined
def word_at(mask: Mask, column: int) -> int:
    """The 32 bits from `column` on, with zeros past the bitmask's end."""
    address, stride, words, offset = mask
    index, shift = (offset + column) >> 5, (offset + column) & 31
    bits = load_word(address + index * stride) if index < words else 0
    if shift and index + 1 < words:
        bits |= load_word(address + (index + 1) * stride) << 32
    return (bits >> shift) & ALL


@inlined
def is_scannable(mask: Mask, column: int) -> bool:
    """Whether the bits of a scan's columns are all there, in neighbouring words."""
    return mask.word_stride == 4 and mask.vocab_offset + column + SCAN_COLUMNS <= 32 * mask.words


@inlined
def scan(mask: Mask, column: int, word: int) -> int:
    """A bit for each of the next `SCAN_WORDS` words of columns; 0 where it is sure to be `word`."""
    if not is_scannable(mask, column):
        return ALL
    token = mask.vocab_offset + column
    address = mask.address + 4 * (token >> 5)
    flags = words_other_than(address, word)
    return flags | words_other_than(address + 4, word) if token & 31 else flags
