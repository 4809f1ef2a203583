"""The masking kernel in Python, for numba's CUDA target.

A block reads its words into shared memory, and leaves at once if they forbid nothing. Otherwise
each thread skips, fills or blends 16-byte packs, with all of a step's loads ahead of its stores.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda
from numpy import int32, uint32

from maskops.backends.arguments import LISTED_ITEMSIZE, Listed, MaskArguments, Vector
from maskops.backends.gpu.backend import LINE_BYTES, MaskTile
from maskops.backends.numba_cuda.memory import integer_loader, logit_storer, pack_accessors

ALL = 0xFFFF_FFFF

load_word, load_int32, load_int64 = map(integer_loader, ("uint32", "int32", "int64"))
load_pack, store_pack = pack_accessors()


@cuda.jit(device=True, inline="always")
def read_index(index: Vector, listed: Listed, entry: int, absent: int) -> int:
    if index.itemsize == 0:
        return absent
    if index.itemsize == LISTED_ITEMSIZE:
        place = index.address + entry
        return ((listed[place >> 2] >> (16 * (place & 3))) + 1 & 0xFFFF) - 1
    address = index.address + entry * index.stride
    return load_int64(address) if index.itemsize == 8 else load_int32(address)


@cuda.jit(device=True, inline="always")
def bits_between(start: int, stop: int) -> int:
    return (ALL << min(max(start, 0), 32)) & ~(ALL << min(max(stop, 0), 32)) & ALL


def build(itemsize: int, tile: MaskTile, aligned: bool) -> Callable[..., None]:
    """numba freezes the closure's values, so each tile compiles with its loops unrolled."""
    threads, block_words, steps, blends = 32 * tile.warps, tile.words, tile.steps, bool(tile.blends)
    pack = 16 // itemsize
    whole_pack = (1 << pack) - 1
    step_packs = tile.step_words // pack
    thread_words = -(-block_words // threads)
    store_logit = logit_storer(itemsize)

    @cuda.jit(device=True, inline="always")
    def blend(old: int, fill: int, bits: int, part: int) -> int:
        if itemsize > 2:
            return fill if bits & (1 << (4 * part // itemsize)) else old
        replaced = ((bits * 0x8001) >> (2 * part) & 0x1_0001) * 0xFFFF  # A bit for each half.
        return (old & (replaced ^ ALL)) | (fill & replaced)

    def mask_logits(call: MaskArguments) -> None:
        arrays, geometry = call.arrays, call.geometry
        columns, vocab_offset, fill = geometry.columns, geometry.vocab_offset, geometry.fill
        word_stride = geometry.word_stride
        forbidden = cuda.shared.array(block_words, uint32)
        thread = cuda.threadIdx.x & 1023  # Tells the compiler that 32 bits are enough.
        entry = cuda.blockIdx.z * cuda.gridDim.y + cuda.blockIdx.y
        if entry >= arrays.entries:
            return
        row = mask_row = entry
        words = geometry.words
        if call.rows.itemsize | call.mask_rows.itemsize:
            row = read_index(call.rows, call.listed, entry, entry)
            mask_row = read_index(call.mask_rows, call.listed, entry, row)
            if row < 0 or row >= arrays.logits_rows or mask_row == -1:
                return
            if mask_row < 0 or mask_row >= arrays.bitmask_rows:
                words = 0
        stride = itemsize if blends or aligned else geometry.column_stride
        row_start = arrays.logits + row * geometry.row_stride
        lead = (row_start & (LINE_BYTES - 1)) // itemsize
        if aligned or stride != itemsize:
            lead = 0
        column = cuda.blockIdx.x * 32 * block_words - lead
        run = row_start + column * stride
        first_word, shift = (vocab_offset + column) >> 5, (vocab_offset + column) & 31
        if aligned:
            shift, word_stride = 0, 4
        mask = arrays.bitmask + mask_row * geometry.mask_row_stride

        loaded = cuda.local.array(thread_words, uint32)
        for i in range(thread_words):
            index, allowed = first_word + i * threads + thread, 0
            if i * threads + thread < block_words:
                if 0 <= index < words:
                    allowed = load_word(mask + index * word_stride)
                if shift and 0 <= index + 1 < words:
                    allowed |= load_word(mask + (index + 1) * word_stride) << 32
            loaded[i] = ~(allowed >> shift) & ALL
        is_busy = False
        for i in range(thread_words):
            word, bits = i * threads + thread, int(loaded[i])
            if word >= block_words:
                break
            start, stop = -column - 32 * word, columns - column - 32 * word
            if aligned:
                bits = bits if stop > 0 else 0
            elif start > 0 or stop < 32:
                bits &= bits_between(start, stop)
                if blends:  # A pack that sticks out of the row must not be blended.
                    loose = bits & ~bits_between((start + pack - 1) & -pack, stop & -pack)
                    bits ^= loose
                    address = run + 32 * word * itemsize
                    while loose:
                        if loose & 1:
                            store_logit(address, fill)
                        loose, address = loose >> 1, address + itemsize
            forbidden[word] = bits
            is_busy |= bits != 0
        if not cuda.syncthreads_or(int32(is_busy)):
            return

        low, high = fill & ALL, (fill >> 32) & ALL
        flags = cuda.local.array(step_packs, uint32)
        parts = cuda.local.array((step_packs, 4), uint32)
        for step in range(steps):
            first = (step * step_packs * threads + thread) * pack
            is_busy = False
            for i in range(step_packs):
                at = first + i * threads * pack
                flags[i] = (forbidden[at >> 5] >> (at & 31)) & whole_pack
                is_busy |= flags[i] != 0
            if not is_busy:
                continue
            for i in range(step_packs):
                parts[i, 0] = parts[i, 1] = parts[i, 2] = parts[i, 3] = 0
                if blends and flags[i] != 0 and flags[i] != whole_pack:
                    old = load_pack(run + (first + i * threads * pack) * itemsize)
                    parts[i, 0], parts[i, 1], parts[i, 2], parts[i, 3] = old
            for i in range(step_packs):
                address, bits = run + (first + i * threads * pack) * stride, int(flags[i])
                if bits != 0 if blends else bits == whole_pack and stride == itemsize:
                    store_pack(
                        address,
                        blend(parts[i, 0], low, bits, 0),
                        blend(parts[i, 1], high, bits, 1),
                        blend(parts[i, 2], low, bits, 2),
                        blend(parts[i, 3], high, bits, 3),
                    )
                elif not blends:
                    for place in range(pack):
                        if bits & (1 << place):
                            store_logit(address + place * stride, fill)

    return mask_logits
