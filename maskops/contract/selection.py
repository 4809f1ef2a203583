"""Reads `indices` and `bitmask_indices`, and works out which rows take which masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from maskops.arrays.library import HOST, Array, Layout
from maskops.arrays.lookup import layout_of
from maskops.contract.options import IndexArgument, is_integer


class DeviceIndex(NamedTuple):
    """An index array on a GPU. Nothing has checked its entries, so the kernel has to.

    It skips an entry whose logits row does not exist, or whose `bitmask_indices` value is -1. Any
    other bitmask row that does not exist allows nothing.
    """

    array: Array
    layout: Layout


Index: TypeAlias = "list[int] | DeviceIndex | None"


class Selection(NamedTuple):
    """Entry k, for k below `entries`, pairs logits row `rows[k]` with bitmask row `mask_rows[k]`.

    With `rows` None the logits row is k. With `mask_rows` None the bitmask row is the logits row.
    Where no `DeviceIndex` is involved, every entry is in range and no logits row comes twice.
    """

    entries: int
    logits_rows: int
    bitmask_rows: int
    rows: Index = None
    mask_rows: Index = None

    @property
    def is_checked(self) -> bool:
        return not (isinstance(self.rows, DeviceIndex) or isinstance(self.mask_rows, DeviceIndex))

    def pairs(self) -> tuple[Sequence[int], Sequence[int]]:
        """The logits rows and their bitmask rows, for indices that came from the host."""
        if isinstance(self.rows, DeviceIndex) or isinstance(self.mask_rows, DeviceIndex):
            raise TypeError("indices on a GPU cannot be listed")
        rows = range(self.entries) if self.rows is None else self.rows
        return rows, rows if self.mask_rows is None else self.mask_rows

    def mask_of_each_row(self) -> list[int]:
        """Each logits row's bitmask row or -1, for indices that came from the host."""
        masks = [-1] * self.logits_rows
        for row, mask_row in zip(*self.pairs(), strict=True):
            masks[row] = mask_row
        return masks


_ONLY_INT = {int}

xgrammar_patches: set[object] = set()
"""While any is in place, a bitmask may have spare rows, as xgrammar's callers expect."""


def read_index(argument: str, value: IndexArgument) -> Index:
    """Host indices are copied, so the caller may reuse its own."""
    if value is None:
        return None
    if isinstance(value, (list, tuple, range)):
        if set(map(type, value)) <= _ONLY_INT:
            return list(value)
        for entry in value:
            if not is_integer(entry):
                raise TypeError(f"{argument} holds {entry!r}; expected integers")
        return [int(entry) for entry in value]
    array: Array = value
    layout = index_layout(argument, array)
    if layout.device == HOST:
        return array.tolist()
    if layout.itemsize < 4:  # Kernels read only int32 and int64.
        with layout.library.using(layout.device):
            array = layout.library.cast(array, "int32")
    return DeviceIndex(array, layout_of(array))


def index_layout(argument: str, array: Array) -> Layout:
    layout = layout_of(array, argument, "a list, tuple, range or 1-D integer array")
    if layout.dtype not in ("int16", "int32", "int64"):
        raise TypeError(f"{argument} has dtype {layout.dtype}; expected int16, int32 or int64")
    if array.ndim != 1:
        raise ValueError(f"{argument} has shape {tuple(array.shape)}; expected 1 dimension")
    return layout


def index_length(index: Array) -> int:
    return index.layout.width if type(index) is DeviceIndex else len(index)


def every_row(logits_rows: int, bitmask_rows: int) -> Selection:
    if logits_rows != bitmask_rows and not (xgrammar_patches and logits_rows < bitmask_rows):
        raise ValueError(
            f"logits has {logits_rows} rows and bitmask has {bitmask_rows}; expected the same "
            "number, or indices or bitmask_indices to pair them"
        )
    return Selection(logits_rows, logits_rows, bitmask_rows)


def select_rows(rows: Index, mask_rows: Index, logits_rows: int, bitmask_rows: int) -> Selection:
    if rows is None and mask_rows is None:
        return every_row(logits_rows, bitmask_rows)
    entries = logits_rows if rows is None else index_length(rows)
    if mask_rows is not None and index_length(mask_rows) != entries:
        raise ValueError(
            f"bitmask_indices has {index_length(mask_rows)} entries; expected {entries}, one for "
            f"each {'row of logits' if rows is None else 'entry of indices'}"
        )
    if mask_rows is None and bitmask_rows < logits_rows:
        _check_range("indices", rows, 0, bitmask_rows, "bitmask")
    else:
        _check_range("indices", rows, 0, logits_rows, "logits")
    if mask_rows is None:
        if isinstance(rows, list) and len(set(rows)) < entries:
            rows = list(dict.fromkeys(rows))
            entries = len(rows)
    else:
        _check_range("bitmask_indices", mask_rows, -1, bitmask_rows, "bitmask")
        if isinstance(mask_rows, list) and not isinstance(rows, DeviceIndex):
            masks = _one_mask_per_row(range(entries) if rows is None else rows, mask_rows)
            entries, rows, mask_rows = len(masks), list(masks), list(masks.values())
    return Selection(entries if logits_rows else 0, logits_rows, bitmask_rows, rows, mask_rows)


def _check_range(argument: str, index: Index, least: int, rows: int, array: str) -> None:
    if isinstance(index, list) and index and (min(index) < least or max(index) >= rows):
        entry = next(entry for entry in index if not least <= entry < rows)
        raise IndexError(
            f"{argument} holds {entry}, but {array} has {rows} rows; "
            f"expected {least} <= index < {rows}"
        )


def _one_mask_per_row(rows: Sequence[int], mask_rows: list[int]) -> dict[int, int]:
    masks: dict[int, int] = {}
    for row, mask_row in zip(rows, mask_rows, strict=True):
        if mask_row != -1 and masks.setdefault(row, mask_row) != mask_row:
            raise ValueError(
                f"indices and bitmask_indices give row {row} both mask {masks[row]} and mask "
                f"{mask_row}; expected one mask for each row"
            )
    return masks
