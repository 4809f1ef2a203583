"""Compiling ahead of the first request."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from maskops import state
from maskops.arrays import is_dispatched_tensor
from maskops.backend import OPERATIONS
from maskops.diagnostics import planned
from maskops.layout import HOST, Array
from maskops.selector import select
from maskops.spec import Spec
from maskops.tables_in_use import source_for

_WIDTH = 4096


def warmup(logits: Array, bitmask: Array | None = None, **options: Any) -> None:
    """Compiles and checks every kernel that logits of this library, dtype and device can need.

    Takes the main call's arguments and writes nothing. Afterwards no batch size, vocabulary,
    alignment or index form compiles anything, in the main call, `masked_argmax` or `masked_sample`.
    """
    if is_dispatched_tensor(logits):
        logits, bitmask, options = logits.to_local(), None, {"backend": options.get("backend")}
    if bitmask is None:
        bitmask, options = np.empty((0, 0), np.int32), {"backend": options.get("backend")}
        options["indices"] = []
    for operation in OPERATIONS:
        plan = planned(operation, logits, bitmask, **options)
        source = source_for(plan.spec.logits.library, plan.spec.logits.device)
        cells = [c for c in source.section.cells if c.operation == operation] if source else []
        itemsize = plan.cell and plan.cell.itemsize
        with state.lock:
            for cell in (plan.cell, *(c for c in cells if c.itemsize == itemsize)):
                for spec in _every_form(plan.spec):
                    select(operation, spec, cell, plan.request)


def _every_form(spec: Spec) -> list[Spec]:
    """Contiguous; the same with indices; a padded shard; ragged with host inputs; strided."""
    whole = spec.logits.contiguous(_WIDTH)._replace(records_gradients=False)
    words = spec.bitmask.contiguous(_WIDTH // 32)._replace(device=whole.device)
    plain = Spec(whole, words, _WIDTH)
    ragged = whole.contiguous(_WIDTH + 1)
    return [
        plain,
        replace(plain, indices=whole.device),
        replace(plain, logits=whole._replace(row_stride=2 * whole.row_stride), vocab_offset=1),
        Spec(ragged, words._replace(device=HOST), ragged.width, indices=HOST),
        replace(plain, logits=whole._replace(column_stride=2 * whole.itemsize)),
    ]
