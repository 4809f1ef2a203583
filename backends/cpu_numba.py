"""The `cpu-numba` backend."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable
from functools import cache
from typing import Any

import numba

from maskops.backend import Backend, Chooser, Draw, Masker, Tile
from maskops.backends import cpu_numba_kernels as kernels
from maskops.backends.cpu_threads import row_runner
from maskops.backends.operands import layout_operands, packed
from maskops.draws import HOTTEST
from maskops.layout import HOST, Array
from maskops.rows import Selection
from maskops.spec import Spec


@cache
def compiled(kernel: Callable[[Any], int], itemsize: int) -> Any:
    signature = numba.int64(numba.types.CPointer(getattr(numba, f"uint{8 * itemsize}")))
    return numba.cfunc(signature, cache=True, error_model="numpy")(kernel)


class NumbaBackend(Backend):
    def unsupported(self, spec: Spec) -> list[str]:
        return [] if spec.logits.device == HOST else ["needs logits on the host"]

    def prepare_mask(self, spec: Spec, tile: Tile) -> Masker:
        run = row_runner(compiled(kernels.mask_rows, spec.logits.itemsize).address, spec)
        logits_address, bitmask_address = spec.logits.library.address, spec.bitmask.library.address
        pack, layout = struct.Struct("4q").pack, packed(layout_operands(spec))

        def mask(logits: Array, bitmask: Array, selection: Selection) -> None:
            indices = 0, 0
            if selection.rows is not None:
                rows, mask_rows = (array("q", index) for index in selection.pairs())
                indices = rows.buffer_info()[0], mask_rows.buffer_info()[0]
            arrays = pack(logits_address(logits), bitmask_address(bitmask), *indices)
            run(selection.entries, arrays + layout)

        return mask

    def prepare_choose(self, spec: Spec, tile: Tile) -> Chooser:
        run = row_runner(compiled(kernels.choose_tokens, spec.logits.itemsize).address, spec)
        library, bitmask_address = spec.logits.library, spec.bitmask.library.address
        fixed = (spec.logits.width, *layout_operands(spec))

        def choose(logits: Array, bitmask: Array, selection: Selection, draw: Draw) -> Array:
            rows = selection.logits_rows
            ids = library.empty((rows,), "int64", HOST)
            mask_rows, scales = _mask_of_each_row(selection), _scales(draw.temperature, rows)
            arguments = (
                library.address(logits),
                bitmask_address(bitmask),
                mask_rows.buffer_info()[0] if mask_rows else 0,
                scales.buffer_info()[0] if scales else 0,
                draw.seed,
                library.address(ids),
                *fixed,
            )
            run(rows, packed(arguments))
            return ids

        return choose


def _mask_of_each_row(selection: Selection) -> array[int] | None:
    if selection.rows is None:
        return None
    mask_rows = array("q", [-1]) * selection.logits_rows
    for row, mask_row in zip(*selection.pairs(), strict=True):
        mask_rows[row] = mask_row
    return mask_rows


def _scales(temperature: float | Array, rows: int) -> array[float] | None:
    """The reciprocal of each row's temperature, or 0 for greedy."""
    if isinstance(temperature, float):
        return array("d", [min(1 / temperature, HOTTEST)]) * rows if temperature else None
    return array("d", [min(1 / t, HOTTEST) if t else 0 for t in temperature.tolist()])


BACKEND = NumbaBackend()
