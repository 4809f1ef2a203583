"""The sampler's result for logits with no token to choose from, and for a single row."""

from __future__ import annotations

import math
from typing import Any

from maskops.arrays.library import Layout
from maskops.contract.sampling import Sampled


def nothing_sampled(logits: Layout, rows: int, logprobs: int | None) -> Any:
    library, device = logits.library, logits.device
    with library.using(device):
        ids = library.full((rows,), -1, library.id_dtype, device)
        if logprobs is None:
            return ids
        return Sampled(
            ids,
            library.full((rows,), -math.inf, "float32", device),
            library.full((rows, logprobs), -1, library.id_dtype, device),
            library.full((rows, logprobs), -math.inf, "float32", device),
        )


def only_row(result: Any) -> Any:
    if isinstance(result, Sampled):
        return Sampled(*map(only_row, result))
    return result.reshape(tuple(result.shape[1:]))
