"""Compiling ahead of the first request."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from maskops.arrays.library import HOST, Array, Layout
from maskops.arrays.lookup import is_dispatched_tensor
from maskops.contract.options import Options
from maskops.contract.sampling import SAMPLING_FEATURES
from maskops.contract.spec import Spec, logits_layout
from maskops.dispatch.operations import CHOOSE, MASK, Operation
from maskops.dispatch.plans import resolve
from maskops.dispatch.selector import requested, select
from maskops.dispatch.table.format import Cell
from maskops.dispatch.table.sources import sources_for
from maskops.runtime.process import setup_lock

_WIDTH = 4096
_FEATURES: dict[Operation, list[frozenset[str]]] = {
    MASK: [frozenset()],
    CHOOSE: [
        frozenset({"argmax"}),
        frozenset({"argmax", "temperature", "logprobs"}),
        frozenset({"argmax", "temperature", "top_p"}),
        SAMPLING_FEATURES,
    ],
}


def warmup(logits: Array, bitmask: Array | None = None, **options: Any) -> None:
    """Compiles and checks every kernel that logits of this library, dtype and device can need.

    Takes the main call's arguments and writes nothing. Afterwards no batch size, vocabulary,
    alignment, index form or sampling setting compiles anything. JAX and MLX compile for each
    shape, so for their arrays it does nothing.
    """
    given = Options(**options)
    if is_dispatched_tensor(logits):
        logits, bitmask = logits.to_local(), None
    if not logits_layout(logits).library.is_mutable:
        return
    if bitmask is not None:
        resolve(MASK, logits, bitmask, given)
    warm_operations(logits, (MASK, CHOOSE), given.backend)


def warm_operations(
    logits: Array, operations: Sequence[Operation], backend: str | None = None
) -> None:
    layout = logits_layout(logits)._replace(writable=True, records_gradients=False)
    request, cells = requested(backend), {}
    for source in sources_for(layout.library, layout.device):
        sizes = {cell.itemsize for cell in source.section.cells}
        nearest = min(sizes, key=lambda size: abs(size - layout.itemsize), default=None)
        for cell in source.section.cells:
            if cell.itemsize == nearest:  # Cells with the same order and tiles need the same.
                cells[cell.operation, tuple(rank[:2] for rank in cell.ranking)] = cell
    with setup_lock:
        for operation in operations:
            own: list[Cell | None] = [c for c in cells.values() if c.operation == operation.name]
            for sampling, ranked, spec in product(
                _FEATURES[operation], own or [None], _every_form(layout)
            ):
                select(operation, replace(spec, sampling=sampling), ranked, request)


def _every_form(like: Layout) -> list[Spec]:
    """Contiguous; the same with indices; a padded shard; ragged with host inputs; strided."""
    whole = like.contiguous(_WIDTH)
    words = Layout(like.library, like.device, "int32", 4, 0, 0, 0).contiguous(_WIDTH // 32)
    simplest = Spec(whole, words, _WIDTH)
    ragged = whole.contiguous(_WIDTH + 1)
    return [
        simplest,
        replace(simplest, indices=whole.device),
        replace(simplest, logits=whole._replace(row_stride=2 * whole.row_stride), vocab_offset=1),
        Spec(ragged, words._replace(device=HOST), ragged.width, indices=HOST),
        replace(simplest, logits=whole._replace(column_stride=2 * whole.itemsize)),
        replace(simplest, indices=whole.device, bitmask_indices=whole.device),
    ]
