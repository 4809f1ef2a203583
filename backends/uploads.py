"""Moves host inputs with the logits' own library, for kernels that cannot read pinned memory."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from maskops.arrays import library_of, numpy_rows
from maskops.backends.operands import Feed, Run, direct_feed
from maskops.layout import Array
from maskops.rows import DeviceIndex, Index, Selection
from maskops.spec import Spec, refuse_capture


def upload(spec: Spec, bitmask: Array, selection: Selection) -> tuple[Array, Selection]:
    """The same call with its bitmask and its indices on the logits' device."""
    library, device = spec.logits.library, spec.logits.device
    if "bitmask" in spec.host_inputs:
        refuse_capture(spec)
        if selection.rows is not None and selection.is_checked:
            used, places = np.unique(np.array(selection.pairs()[1], np.int64), return_inverse=True)
            bitmask = numpy_rows(bitmask)[used].view(np.int32)
            selection = selection._replace(bitmask_rows=len(used), mask_rows=places.tolist())
        bitmask = library.adopt(bitmask, device)

    def moved(index: Index) -> Index:
        if not isinstance(index, list):
            return index
        array = library.adopt(np.array(index, np.int64), device)
        return DeviceIndex(array, library.layout(array))

    rows, mask_rows = moved(selection.rows), moved(selection.mask_rows)
    return bitmask, selection._replace(rows=rows, mask_rows=mask_rows)


def uploading_feed(spec: Spec) -> Feed:
    def feed(run: Run, logits: Array, bitmask: Array, selection: Selection) -> None:
        bitmask, selection = upload(spec, bitmask, selection)
        moved = replace(spec, bitmask=library_of(bitmask).layout(bitmask))
        direct_feed(moved)(run, logits, bitmask, selection)

    return feed
