"""Masking, in place or into a new array."""

from __future__ import annotations

from typing import Any

from maskops.arrays.library import Array
from maskops.arrays.lookup import library_of
from maskops.contract.options import IndexArgument, Options
from maskops.dispatch.calls import NOT_RUN, run_call
from maskops.ops import immutable
from maskops.runtime.internals import is_compiling


def apply_token_bitmask_inplace(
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
) -> None:
    """Sets each logit that `bitmask` forbids to -inf. Allowed logits keep their exact bits.

    Args:
        logits: A 1-D or 2-D float array (torch, NumPy or CuPy) with any strides.
        bitmask: int32 or uint32 words, on the logits' device or the host. Token `t` is allowed
            where bit `t % 32` of word `t // 32` is 1. Tokens past the last word are masked.
        vocab_size: Tokens from this id onward are left alone.
        indices: The rows of `logits` to mask; by default, all.
        bitmask_indices: For each selected row, the bitmask row that it takes, or -1 for none.
            By default a row takes the bitmask row of the same number.
        vocab_offset: The token id of column 0, for a vocabulary shard.
        non_blocking: Saves a copy of a pinned bitmask. Fill it before the call, and leave it
            unchanged until the stream has passed the call.
        masked_count: About how many tokens a row masks. It changes only the speed.
        backend: A backend's name or "auto"; overrides the MASKOPS_BACKEND variable.

    Raises:
        TypeError, ValueError, IndexError: Bad input; nothing has been written.
        BackendError: The named backend cannot run this call.
    """
    if not is_compiling():
        outcome = run_call(
            None, (), logits, bitmask, vocab_size, indices, bitmask_indices, vocab_offset,
            non_blocking, masked_count, backend,
        )  # fmt: skip
        if outcome is not NOT_RUN:
            return
        if immutable.holds(logits):
            raise TypeError(
                f"logits is a {library_of(logits).name} array, which cannot change in place; "
                "maskops.apply_token_bitmask returns masked logits"
            )
    from maskops.ops import torch_ops

    options = Options(
        vocab_size, indices, bitmask_indices, vocab_offset, non_blocking, masked_count, backend
    )
    torch_ops.mask(logits, bitmask, options)


def apply_token_bitmask(logits: Array, bitmask: Array, **options: Any) -> Array:
    """As `apply_token_bitmask_inplace`, but returns new logits and leaves its input alone.

    It takes JAX and MLX arrays too, also inside their `jit`, `vmap` and `compile`.
    """
    if not is_compiling() and immutable.holds(logits):
        return immutable.mask(logits, bitmask, options)
    masked = logits.clone() if hasattr(logits, "clone") else logits.copy(order="K")
    apply_token_bitmask_inplace(masked, bitmask, **options)
    return masked
