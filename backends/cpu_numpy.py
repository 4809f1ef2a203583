"""The `cpu-numpy` backend: NumPy alone, a cache-sized block at a time."""

from __future__ import annotations

import numpy as np

from maskops.arrays import numpy_rows
from maskops.backend import Backend, Masker, Tile
from maskops.bitmask import word_count
from maskops.layout import HOST, Array
from maskops.rows import Selection
from maskops.spec import Spec

_BLOCK_WORDS = 8192
_ALL_ALLOWED = np.uint32(0xFFFF_FFFF)


class NumpyBackend(Backend):
    def unsupported(self, spec: Spec) -> list[str]:
        return [] if spec.logits.device == HOST else ["needs logits on the host"]

    def prepare_mask(self, spec: Spec, tile: Tile) -> Masker:
        fill = np.dtype(f"u{spec.logits.itemsize}").type(spec.fill)
        block_columns = max(1, min(spec.columns, 32 * _BLOCK_WORDS))
        block_rows = _BLOCK_WORDS // word_count(block_columns)

        def mask(logits: Array, bitmask: Array, selection: Selection) -> None:
            bits, words = numpy_rows(logits)[:, : spec.columns], numpy_rows(bitmask)
            for row, mask_row, rows in _runs(selection, block_rows):
                for column in range(0, spec.columns, block_columns):
                    block = bits[row : row + rows, column : column + block_columns]
                    token = spec.vocab_offset + column
                    masks = _words_from(words[mask_row : mask_row + rows], token, block.shape[1])
                    _mask_block(block, masks, fill)

        return mask


def _runs(selection: Selection, longest: int) -> list[list[int]]:
    """Stretches where both row numbers rise together, which slicing can view without a copy."""
    if selection.rows is None:
        entries = selection.entries
        return [[row, row, min(longest, entries - row)] for row in range(0, entries, longest)]
    runs: list[list[int]] = []
    for row, mask_row in zip(*selection.pairs(), strict=True):
        if runs and row - runs[-1][0] == mask_row - runs[-1][1] == runs[-1][2] < longest:
            runs[-1][2] += 1
        else:
            runs.append([row, mask_row, 1])
    return runs


def _words_from(words: Array, token: int, columns: int) -> Array:
    """Words whose first bit is `token`'s, with zeros past the bitmask's end."""
    (first, shift), count = divmod(token, 32), word_count(columns)
    words = words[:, first : first + count + 1]
    if shift == 0 and words.shape[1] >= count:
        return words[:, :count]
    padded = np.zeros((len(words), count + 1), np.uint32)
    padded[:, : words.shape[1]] = words
    return padded[:, :-1] >> shift | padded[:, 1:] << 1 << (31 - shift)


def _mask_block(bits: Array, words: Array, fill: Array) -> None:
    """Real masks are lopsided, so it pays to expand only the words that hold both kinds of bit."""
    whole = bits.shape[1] // 32
    if whole < words.shape[1]:
        _blend(bits[:, 32 * whole :], words[:, whole:], fill)
        bits, words = bits[:, : 32 * whole], words[:, :whole]
    touched, is_open = words != _ALL_ALLOWED, words != 0
    touched_count = np.count_nonzero(touched)
    if touched_count == 0:
        return
    mixed = touched & is_open
    mixed_count = np.count_nonzero(mixed)
    if 3 * mixed_count > words.size:
        _blend(bits, words, fill)
        return
    groups = bits.reshape(len(bits), whole, 32)
    if mixed_count:
        places = np.divmod(np.flatnonzero(mixed), whole)
        gathered = groups[places]
        _blend(gathered, words[places][:, None], fill)
        groups[places] = gathered
    if touched_count > mixed_count:
        _fill_groups(groups, ~is_open, fill)


def _fill_groups(groups: Array, closed: Array, fill: Array) -> None:
    if groups.strides[2] != groups.itemsize:
        groups[closed] = fill
        return
    # Seen as one record, a word's 32 logits take one copy instead of a loop of 32.
    record = f"V{32 * groups.itemsize}"
    groups.view(record)[..., 0][closed] = np.full(32, fill).view(record)[0]


def _blend(bits: Array, words: Array, fill: Array) -> None:
    """Arithmetic, because NumPy's `where` mispredicts a branch on every other random bit."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    allowed = np.unpackbits(octets.ravel(), bitorder="little").reshape(len(bits), -1)
    kept = bits ^ fill
    kept *= allowed[:, : bits.shape[1]]
    np.bitwise_xor(kept, fill, out=bits)


BACKEND = NumpyBackend()
