"""The `cpu-numpy` backend: NumPy alone, a cache-sized block at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from maskops.arrays.library import HOST, Array
from maskops.arrays.lookup import numpy_rows
from maskops.arrays.numpy import LIBRARY
from maskops.backends.words import words_from
from maskops.contract.backend import Backend, Masker, Tile
from maskops.contract.selection import Selection
from maskops.contract.spec import Spec, word_count

_BLOCK_WORDS = 8192
_GATHERED_ROWS = 16
"""If a block has room for this many rows, copying them into one beats a pass for each."""

_ALL_ALLOWED = -1
_SHIFTS = np.arange(8, dtype=np.uint8)[:, None]


class NumpyBackend(Backend):
    def unsupported(self, spec: Spec) -> list[str]:
        return [] if spec.logits.device == HOST else ["needs logits on the host"]

    def prepare_mask(self, spec: Spec, tile: Tile) -> Masker:
        fill = np.dtype(f"u{spec.logits.itemsize}").type(spec.fill)
        layout, columns = spec.logits, spec.columns
        is_column_major = abs(layout.row_stride) == layout.itemsize != layout.column_stride

        def mask(logits: Array, bitmask: Array, selection: Selection) -> None:
            bits, words = numpy_rows(logits)[:, :columns], numpy_rows(bitmask).view(np.int32)
            by_column = is_column_major and selection.rows is None
            most_rows = min(selection.entries, _BLOCK_WORDS) if by_column else 1
            block_columns = max(1, min(columns, 32 * (_BLOCK_WORDS // most_rows)))
            for rows, mask_rows in _blocks(selection, _BLOCK_WORDS // word_count(block_columns)):
                for column in range(0, columns, block_columns):
                    place, token = (
                        (rows, slice(column, column + block_columns)),
                        spec.vocab_offset + column,
                    )
                    block = bits[place]
                    masks = words_from(LIBRARY, HOST, words[mask_rows], token, block.shape[1])
                    (_blend_columns if by_column else _mask_block)(block, masks, fill)
                    if not isinstance(rows, slice):
                        bits[place] = block

        return mask


def _blocks(selection: Selection, most_rows: int) -> Iterator[tuple[Any, Any]]:
    """Some logits rows and their bitmask rows at a time; as slices where those rise one by one."""
    rows, mask_rows = selection.pairs()
    if selection.rows is not None and most_rows < _GATHERED_ROWS:
        most_rows = 1
    for start in range(0, selection.entries, most_rows):
        yield (
            _slice_or_array(rows[start : start + most_rows]),
            _slice_or_array(mask_rows[start : start + most_rows]),
        )


def _slice_or_array(rows: Sequence[int]) -> Any:
    rising = range(rows[0], rows[0] + len(rows))
    if rows == rising or rows == list(rising):
        return slice(rising.start, rising.stop)
    return np.array(rows)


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
    octets = np.ascontiguousarray(words).view(np.uint8)
    allowed = np.unpackbits(octets.ravel(), bitorder="little").reshape(len(bits), -1)
    _keep(bits, allowed[:, : bits.shape[1]], fill)


def _blend_columns(bits: Array, words: Array, fill: Array) -> None:
    """For column-major logits: transposes the bitmask, which is far smaller."""
    octets = np.ascontiguousarray(np.ascontiguousarray(words).view(np.uint8).T)
    allowed = (octets[:, None, :] >> _SHIFTS).reshape(-1, len(bits))
    allowed &= 1
    _keep(bits.T, allowed[: bits.shape[1]], fill)


def _keep(bits: Array, allowed: Array, fill: Array) -> None:
    """Arithmetic, because NumPy's `where` mispredicts a branch on every other random bit."""
    kept = bits ^ fill
    kept *= allowed
    np.bitwise_xor(kept, fill, out=bits)


BACKEND = NumpyBackend()
