"""Choosing among the allowed tokens without writing the logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from maskops.arrays.library import Array
from maskops.contract.options import IndexArgument, Options
from maskops.contract.sampling import LogprobsAfter, features_of
from maskops.dispatch.calls import NOT_RUN, run_call
from maskops.ops import immutable
from maskops.runtime.internals import is_compiling


def masked_argmax(
    logits: Array,
    bitmask: Array | None = None,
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

    Ties go to the lowest id. A row gives -1 if no allowed logit is above -inf, or if one is NaN.
    The options are those of `apply_token_bitmask_inplace`.
    """
    return masked_sample(
        logits, bitmask, temperature=0.0, vocab_size=vocab_size, indices=indices,
        bitmask_indices=bitmask_indices, vocab_offset=vocab_offset, non_blocking=non_blocking,
        masked_count=masked_count, backend=backend,
    )  # fmt: skip


def masked_sample(
    logits: Array,
    bitmask: Array | None = None,
    *,
    temperature: float | Sequence[float] | Array = 1.0,
    top_k: int | Sequence[int] | Array | None = None,
    top_p: float | Sequence[float] | Array | None = None,
    min_p: float | Sequence[float] | Array | None = None,
    top_p_after: Sequence[str] = ("top_k",),
    seed: int | Sequence[int] | Array | None = None,
    step: int | Sequence[int] | Array = 0,
    logprobs: int | None = None,
    logprobs_after: LogprobsAfter = "mask",
    vocab_size: int | None = None,
    indices: IndexArgument = None,
    bitmask_indices: IndexArgument = None,
    vocab_offset: int = 0,
    non_blocking: bool = False,
    masked_count: int | None = None,
    backend: str | None = None,
) -> Any:
    """Draws one allowed token for each row. The result and the options are as in `masked_argmax`.

    `temperature`, the three filters, `seed` and `step` each take a number, or a list or array
    with one for each row:

        ids = masked_sample(logits, bitmask, temperature=[0.7, 0], top_k=50, seed=[4, 9], step=12)

    Args:
        bitmask: None leaves every row free.
        temperature: 0 means greedy.
        top_k: Keeps the k likeliest tokens. None, 0 and -1 keep all.
        top_p: Keeps a token while the likelier ones weigh less than this share of the total.
        min_p: Keeps the tokens that are at least this share as likely as the first.
        top_p_after: Which of "top_k" and "min_p" narrow the total that `top_p` is a share of.
        seed: With one for each row, a row draws the same token wherever it sits in a batch.
            None draws afresh, and follows `torch.manual_seed` for tensors.
        step: The request's position. Each step of a seed is an independent draw.
        logprobs: Returns a `Sampled` instead of the ids, with this many of the likeliest tokens.
        logprobs_after: The distribution that it describes: "mask" (temperature 1 and no filter),
            "temperature", or "filters" (the one drawn from).
        vocab_size: No id from this one onward is chosen.
    """
    settings = temperature, top_k, top_p, min_p, seed, step, top_p_after, logprobs, logprobs_after
    if not is_compiling():
        features = features_of(temperature, top_k, top_p, min_p, logprobs)
        result = run_call(
            features, settings, logits, bitmask, vocab_size, indices, bitmask_indices,
            vocab_offset, non_blocking, masked_count, backend,
        )  # fmt: skip
        if result is not NOT_RUN:
            return result
    options = Options(
        vocab_size, indices, bitmask_indices, vocab_offset, non_blocking, masked_count, backend
    )
    if not is_compiling() and immutable.holds(logits):
        return immutable.sample(logits, bitmask, options, features, settings)
    from maskops.ops import torch_ops

    return torch_ops.sample(logits, bitmask, options, *settings)
