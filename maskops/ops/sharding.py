"""Turns a call on a DTensor into the call on this rank's shard, with no communication."""

from __future__ import annotations

import numpy as np

from maskops.arrays.library import Array
from maskops.arrays.lookup import adopted
from maskops.contract.options import Options, whole_number
from maskops.contract.selection import DeviceIndex, Index, read_index, select_rows


def is_dtensor(array: Array) -> bool:
    """By its attributes, as the class is slow to import and tracing must avoid sys.modules."""
    return hasattr(type(array), "placements") and hasattr(type(array), "device_mesh")


def local_call(logits: Array, bitmask: Array, options: Options) -> tuple[Array, Array, Options]:
    """The bitmask and the indices speak of the whole tensor, and every rank checks all of them."""
    if not is_dtensor(logits):
        raise TypeError(f"logits has type {type(logits).__name__}; expected a tensor or a DTensor")
    indices, bitmask_indices = options.indices, options.bitmask_indices
    spans = _spans("logits", logits)
    vocab_offset = whole_number("vocab_offset", options.vocab_offset, 0) + spans[-1][0]
    has_indices = indices is not None or bitmask_indices is not None
    splits_rows = logits.ndim == 2 and spans[0] != (0, logits.shape[0])
    if is_dtensor(bitmask):
        mask_spans = _spans("bitmask", bitmask)
        if mask_spans != [(0, size) for size in bitmask.shape]:
            same_rows = mask_spans == [spans[0], (0, bitmask.shape[-1])]
            if has_indices or not same_rows or bitmask.shape[0] != logits.shape[0]:
                raise ValueError(
                    f"bitmask has placements {bitmask.placements}; expected it replicated or, "
                    "with no index argument, sharded by row like the logits"
                )
            splits_rows = False
        bitmask = bitmask.to_local()
    if splits_rows:
        bitmask = bitmask if bitmask.ndim == 2 else bitmask[None]
        bitmask, indices, bitmask_indices = _local_rows(
            bitmask,
            read_index("indices", indices),
            read_index("bitmask_indices", bitmask_indices),
            logits.shape[0],
            *spans[0],
        )
    local = Options(options.vocab_size, indices, bitmask_indices, vocab_offset, *options[4:])
    return logits.to_local(), bitmask, local


def _spans(argument: str, tensor: Array) -> list[tuple[int, int]]:
    """The start and stop of this rank's shard along each dimension, as torch.chunk cuts them."""
    from torch.distributed.tensor import Shard

    if tensor.ndim not in (1, 2):
        raise ValueError(f"{argument} has shape {tuple(tensor.shape)}; expected 1 or 2 dimensions")
    spans = [(0, size) for size in tensor.shape]
    mesh = tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if type(placement) is Shard:
            start, stop = spans[placement.dim]
            chunk = -((start - stop) // mesh.size(axis))
            start = min(stop, start + chunk * mesh.get_local_rank(axis))
            spans[placement.dim] = start, min(stop, start + chunk)
        elif not placement.is_replicate():
            raise ValueError(f"{argument} has placement {placement!r}; expected Shard or Replicate")
    if [stop - start for start, stop in spans] != list(tensor.to_local().shape):
        raise ValueError(
            f"{argument} has a local shard of shape {tuple(tensor.to_local().shape)}, which is not "
            "how DTensor cuts its whole shape; pass the local tensor and vocab_offset instead"
        )
    return spans


def _local_rows(
    bitmask: Array, rows: Index, mask_rows: Index, logits_rows: int, start: int, stop: int
) -> tuple[Array, Array, Array]:
    select_rows(rows, mask_rows, logits_rows, len(bitmask))
    masks = mask_rows.array if isinstance(mask_rows, DeviceIndex) else mask_rows
    if masks is None:
        bitmask = bitmask[start:stop]
    if rows is None:
        return bitmask, None, None if masks is None else masks[start:stop]
    if isinstance(rows, DeviceIndex):
        return bitmask, rows.array - start, masks  # The kernel skips the other ranks' rows.
    kept = [entry for entry, row in enumerate(rows) if start <= row < stop]
    if isinstance(mask_rows, DeviceIndex):
        layout = mask_rows.layout
        masks = mask_rows.array[adopted(np.array(kept, np.int64), layout.library, layout.device)]
    elif masks is not None:
        masks = [masks[entry] for entry in kept]
    return bitmask, [rows[entry] - start for entry in kept], masks
