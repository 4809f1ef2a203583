"""Choosing among the allowed tokens without writing the logits."""

from __future__ import annotations

from collections.abc import Sequence

from maskops.draws import read_draw
from maskops.layout import Array
from maskops.masking import needs_torch_op
from maskops.plans import resolve
from maskops.rows import IndexArgument


def masked_argmax(
    logits: Array,
    bitmask: Array,
    *,
    vocab_size: int | None = None,
    indices: IndexArgument = None,
    bitmask_indices: IndexArgument = None,
    vocab_offset: int = 0,
    non_blocking: bool = False,
    masked_count: int | None = None,
    backend: str | None = None,
) -> Array:
    """The best allowed token of each row, as int64 ids in the logits' library and on their device.

    Ties go to the lowest id, and NaN beats every number. A row with no mask is unconstrained, and
    a row that allows nothing gives -1. The options are those of `apply_token_bitmask_inplace`.
    """
    return masked_sample(
        logits,
        bitmask,
        temperature=0.0,
        vocab_size=vocab_size,
        indices=indices,
        bitmask_indices=bitmask_indices,
        vocab_offset=vocab_offset,
        non_blocking=non_blocking,
        masked_count=masked_count,
        backend=backend,
    )


def masked_sample(
    logits: Array,
    bitmask: Array,
    *,
    temperature: float | Sequence[float] | Array = 1.0,
    seed: int | Array | None = None,
    vocab_size: int | None = None,
    indices: IndexArgument = None,
    bitmask_indices: IndexArgument = None,
    vocab_offset: int = 0,
    non_blocking: bool = False,
    masked_count: int | None = None,
    backend: str | None = None,
) -> Array:
    """One draw for each row from the softmax over its allowed tokens; otherwise as `masked_argmax`.

    Args:
        temperature: A number, or one for each row. 0 means greedy.
        seed: The same seed on the same backend repeats the draw; None draws afresh. In a CUDA
            graph it has to be a one-element integer array on the GPU.
    """
    options = (
        vocab_size,
        indices,
        bitmask_indices,
        vocab_offset,
        non_blocking,
        masked_count,
        backend,
    )
    if needs_torch_op(logits):
        from maskops import torch_ops

        return torch_ops.choose(logits, bitmask, temperature, seed, *options)
    plan, selection = resolve("choose", logits, bitmask, *options)
    layout, rows = plan.spec.logits, selection.logits_rows
    if not layout.writable and layout.library.name == "torch":  # Its memory holds the negatives.
        logits = logits.resolve_neg()
        plan, selection = resolve("choose", logits, bitmask, *options)
    draw = read_draw(temperature, seed, layout, rows)
    if rows and layout.width:
        ids = plan.launch(logits, bitmask, selection, draw)
    else:
        ids = layout.library.empty((rows,), "int64", layout.device)
        with layout.library.using(layout.device):
            ids[...] = -1
    return ids if logits.ndim == 2 else ids.reshape(())
