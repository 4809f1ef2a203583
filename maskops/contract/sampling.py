"""The sampler's settings and result."""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple, TypeAlias

from maskops.arrays.library import Array

SAMPLING_FEATURES = frozenset({"argmax", "temperature", "top_k", "top_p", "min_p", "logprobs"})
"""Every call needs "argmax". "temperature" is a random draw, with `seed` and `step`; "top_p"
includes `top_p_after`, and "logprobs" `logprobs_after`."""

FILTERS = frozenset({"top_k", "top_p", "min_p"})

MAX_TEMPERATURE = 1e37
"""Temperatures are clamped between this and its reciprocal, which are normal float32 numbers."""

LogprobsAfter: TypeAlias = Literal["mask", "temperature", "filters"]
LOGPROBS_AFTER: tuple[LogprobsAfter, ...] = ("mask", "temperature", "filters")


class Sampling(NamedTuple):
    """Checked settings. Each of the first six is a number, or a contiguous vector with an entry
    for each row, in the logits' library and on their device: float32, or else int32 or int64.

    Nothing has checked a vector on a GPU, where a value out of range turns its filter off.
    """

    temperature: float | Array = 0.0
    """Anything but a positive number means greedy."""
    top_k: int | Array = 0
    top_p: float | Array = 1.0
    min_p: float | Array = 0.0
    seed: int | Array = 0
    """A number, or a vector of one entry, is one seed that gives each row a draw of its own."""
    step: int | Array = 0
    top_p_after_top_k: bool = True
    top_p_after_min_p: bool = False
    logprobs: int | None = None
    logprobs_after: LogprobsAfter = "mask"


class Sampled(NamedTuple):
    """What `masked_sample` returns when `logprobs` is given. Missing entries are -1 and -inf."""

    ids: Array
    """Each row's token."""
    logprobs: Array
    """That token's log-probability, in float32."""
    top_ids: Array
    """Each row's most likely tokens, the likeliest first."""
    top_logprobs: Array


def features_of(
    temperature: object = 0, top_k: object = None, top_p: object = None, min_p: object = None,
    logprobs: object = None,
) -> frozenset[str]:  # fmt: skip
    """The features that these unchecked keywords may use."""
    draws = type(temperature) not in (float, int) or temperature != 0
    return _features(
        draws, top_k is not None, top_p is not None, min_p is not None, logprobs is not None
    )


@cache
def _features(draws: bool, top_k: bool, top_p: bool, min_p: bool, logprobs: bool) -> frozenset[str]:
    used = {"temperature": True, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    names = [name for name, is_used in used.items() if is_used and draws]
    return frozenset({"argmax", *names, *["logprobs"] * logprobs})
