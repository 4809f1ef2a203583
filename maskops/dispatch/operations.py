"""One record for each thing that a backend can be asked to do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from maskops.arrays.library import Array
from maskops.arrays.lookup import to_numpy
from maskops.backends.plain_sampler import plain_sampler
from maskops.contract.backend import Backend, OperationName, Sampler, Tile
from maskops.contract.sampling import Sampled, Sampling
from maskops.contract.selection import Selection
from maskops.contract.spec import Spec


class Operation(NamedTuple):
    name: OperationName
    writes: bool
    """Whether it changes the logits. If not, it reads every row, selected or not."""
    prepare: Callable[[Backend, Spec, Tile], Callable[..., Any]]
    is_right: Callable[[Callable[..., Any], Spec, tuple[Array, Array, Selection], Array], bool]
    """Runs a prepared call on scratch arguments, given what masking them would leave."""


def _masks_right(
    mask: Callable[..., Any], spec: Spec, arguments: tuple[Array, Array, Selection], masked: Array
) -> bool:
    mask(*arguments)
    return np.array_equal(to_numpy(spec.logits.library.cast(arguments[0], "float32")), masked)


def _prepare_choose(backend: Backend, spec: Spec, tile: Tile) -> Sampler:
    # A read-only tensor is a lazily negated one, whose memory holds the opposite of its values.
    is_negated = spec.logits.library.name == "torch" and not spec.logits.writable
    if spec.sampling <= backend.fuses and not is_negated:
        return backend.prepare_choose(spec, tile)
    return plain_sampler(spec, lambda copy: backend.prepare_mask(copy, backend.tiles("mask")[0]))


def _chooses_right(
    sample: Sampler, spec: Spec, arguments: tuple[Array, Array, Selection], masked: Array
) -> bool:
    result = sample(*arguments, Sampling(logprobs=0 if "logprobs" in spec.sampling else None))
    ids = result.ids if isinstance(result, Sampled) else result
    return np.array_equal(to_numpy(ids), masked.argmax(axis=1))


MASK = Operation("mask", True, lambda backend, *rest: backend.prepare_mask(*rest), _masks_right)
CHOOSE = Operation("choose", False, _prepare_choose, _chooses_right)
OPERATIONS = {operation.name: operation for operation in (MASK, CHOOSE)}
