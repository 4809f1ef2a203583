"""Estimates the masked count from a host bitmask, where the table says that knowing it pays."""

from __future__ import annotations

import numpy as np

from maskops.arrays import numpy_rows
from maskops.layout import HOST, Array
from maskops.selector import table_cell
from maskops.spec import Spec
from maskops.table import MASKED_COUNTS, UNKNOWN, masked_column

_SAMPLE_MICROSECONDS = 20.0
_SAMPLE_ROWS, _SAMPLE_WORDS = 8, 64


def sample_pays(spec: Spec, size_class: int, default_backend: str) -> bool:
    """Whether, at some masked count, another backend saves more than the sample costs."""
    # On a GPU the bus hides the choice of kernel, and with indices a sampled row may be a
    # skipped one, which must not be read.
    if spec.logits.device != HOST or spec.indices or spec.bitmask_indices or not spec.bitmask.width:
        return False

    def savings(masked: str) -> dict[str, float]:
        """For each backend that is ranked ahead of the default one."""
        cell = table_cell("mask", spec, size_class, masked)
        times = {rank.backend: rank.microseconds for rank in cell.ranking} if cell else {}
        ahead = (
            list(times)[: list(times).index(default_backend)] if default_backend in times else []
        )
        return {name: times[default_backend] - times[name] for name in ahead}

    cannot_run = savings(UNKNOWN)
    return any(
        saving > _SAMPLE_MICROSECONDS and name not in cannot_run
        for masked in MASKED_COUNTS
        for name, saving in savings(masked).items()
    )


def sampled_column(bitmask: Array) -> str:
    """The table column that the sampled rows agree on; real batches often mix several."""
    words = numpy_rows(bitmask)
    sample = words[:: len(words) // _SAMPLE_ROWS + 1, :: words.shape[1] // _SAMPLE_WORDS + 1]
    masked = np.unpackbits(np.invert(sample, order="C").view(np.uint8), axis=1)
    columns = {masked_column(count, masked.shape[1]) for count in masked.sum(axis=1).tolist()}
    return columns.pop() if len(columns) == 1 else UNKNOWN
