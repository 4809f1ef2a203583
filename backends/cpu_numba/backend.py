"""Compiles the CPU kernels, and packs their calls."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import cache
from typing import Any

import numba

from maskops.arrays.library import HOST, Array
from maskops.backends.arguments import (
    NO_INDEX,
    NO_INDICES,
    NOTHING_LISTED,
    pack_arrays,
    pack_geometry,
    pack_vector,
    sampling_packer,
)
from maskops.backends.cpu_numba.mask import mask_rows
from maskops.backends.cpu_numba.sampler import sample_rows
from maskops.backends.cpu_numba.threads import row_runner
from maskops.backends.cpu_numba.vectors import LOGIT_TYPES
from maskops.contract.backend import Backend, Masker, Sampler, Tile, reusing_addresses
from maskops.contract.sampling import SAMPLING_FEATURES, Sampling
from maskops.contract.selection import Selection
from maskops.contract.spec import Spec


@cache
def compiled(kernel: Callable[[Any], int], logit_type: Any) -> Any:
    signature = numba.int64(numba.types.CPointer(logit_type))
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(kernel)
    except (OSError, RuntimeError):  # There is no folder that the cache may be written to.
        return numba.cfunc(signature, error_model="numpy")(kernel)


def _index(listed: array[int]) -> bytes:
    return pack_vector(listed.buffer_info()[0], listed.itemsize, listed.itemsize)


class NumbaBackend(Backend):
    fuses = SAMPLING_FEATURES

    def unsupported(self, spec: Spec) -> list[str]:
        return [] if spec.logits.device == HOST else ["needs logits on the host"]

    def prepare_mask(self, spec: Spec, tile: Tile) -> Masker:
        bits = getattr(numba, f"uint{8 * spec.logits.itemsize}")
        run = row_runner(compiled(mask_rows, bits).address, spec)
        logits_address, bitmask_address = spec.logits.library.address, spec.bitmask.library.address
        geometry = pack_geometry(spec)
        unindexed = NO_INDICES + geometry

        @reusing_addresses
        def mask(
            logits: Array, bitmask: Array, selection: Selection, address: int = 0, words: int = 0
        ) -> None:
            if not address:
                address, words = logits_address(logits), bitmask_address(bitmask)
            entries, rows, bitmask_rows, listed, _ = selection
            arrays = pack_arrays(address, words, entries, rows, bitmask_rows)
            if listed is None:
                run(entries, arrays + unindexed, (logits, bitmask))
                return
            lists = [array("q", index) for index in selection.pairs()]
            indices = _index(lists[0]) + _index(lists[1]) + NOTHING_LISTED
            run(entries, arrays + indices + geometry, (logits, bitmask, lists))

        return mask

    def prepare_choose(self, spec: Spec, tile: Tile) -> Sampler:
        run = row_runner(compiled(sample_rows, LOGIT_TYPES[spec.logits.dtype]).address, spec)
        logits_address, bitmask_address = spec.logits.library.address, spec.bitmask.library.address
        geometry, pack_sampling = pack_geometry(spec), sampling_packer(spec.logits)

        def sample(logits: Array, bitmask: Array, selection: Selection, sampling: Sampling) -> Any:
            entries, rows, bitmask_rows, listed, _ = selection
            words = bitmask_address(bitmask) if entries else 0
            call = pack_arrays(logits_address(logits), words, entries, rows, bitmask_rows)
            masks = None if listed is None else array("q", selection.mask_of_each_row())
            call += NO_INDEX + _index(masks) + NOTHING_LISTED if masks else NO_INDICES
            result, settings = pack_sampling(sampling, rows)
            run(rows, call + geometry + settings, (logits, bitmask, masks, sampling, result))
            return result

        return sample


BACKEND = NumbaBackend()
