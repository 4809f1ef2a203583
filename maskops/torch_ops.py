"""The calls as torch.library ops, for torch.compile and for tensor subclasses.

Only traced calls import this module, and eager calls on plain tensors never pay for the dispatcher.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from maskops.arrays_torch import records_gradients
from maskops.choosing import masked_sample
from maskops.layout import Array
from maskops.masking import apply_token_bitmask_inplace
from maskops.rows import IndexArgument
from maskops.sharding import Options, is_dtensor, local_call

_OPTIONS = (
    "SymInt? vocab_size, Tensor? indices, Tensor? bitmask_indices, SymInt vocab_offset, "
    "bool non_blocking, SymInt? masked_count, str? backend"
)
_OPTION_NAMES = [option.split()[1] for option in _OPTIONS.split(",")]


@torch.library.custom_op(
    "maskops::apply_token_bitmask_inplace",
    mutates_args=("logits",),
    schema=f"(Tensor(a!) logits, Tensor bitmask, {_OPTIONS}) -> ()",
)
def _mask_op(logits: Array, bitmask: Array, *options: Any) -> None:
    apply_token_bitmask_inplace(logits, bitmask, **dict(zip(_OPTION_NAMES, options, strict=True)))


@torch.library.custom_op(
    "maskops::masked_sample",
    mutates_args=(),
    schema=(
        "(Tensor logits, Tensor bitmask, Scalar temperature, Tensor? temperatures, Tensor? seed, "
        f"{_OPTIONS}) -> Tensor"
    ),
)
def _choose_op(
    logits: Array, bitmask: Array, temperature: float, temperatures: Array, seed: Array, *rest: Any
) -> Array:
    heat = temperature if temperatures is None else temperatures
    options = dict(zip(_OPTION_NAMES, rest, strict=True))
    return masked_sample(logits, bitmask, temperature=heat, seed=seed, **options)


@_choose_op.register_fake
def _(logits: Array, *arguments: Any) -> Array:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


def mask_recording_gradients(logits: Array, mask: Callable[[Array], None]) -> None:
    """Lets `mask` mark an array of zeros, and leaves the write itself to autograd."""
    marks = torch.zeros_like(logits, memory_format=torch.contiguous_format)
    mask(marks)
    logits.masked_fill_(marks != 0, -math.inf)


def mask(logits: Array, bitmask: Array, *options: Any) -> None:
    if isinstance(logits, np.ndarray):  # dynamo traces NumPy code too.
        logits = torch.from_numpy(logits)
    if records_gradients(logits):
        mask_recording_gradients(logits, lambda marks: mask(marks, bitmask, *options))
    elif is_dtensor(logits):
        shard, bitmask, local_options = local_call(logits, bitmask, options)
        apply_token_bitmask_inplace(
            shard, bitmask, **dict(zip(_OPTION_NAMES, local_options, strict=True))
        )
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(logits)
    else:
        _mask_op(logits, torch.as_tensor(bitmask), *_with_tensor_indices(options))


def choose(logits: Array, bitmask: Array, temperature: Any, seed: Any, *options: Any) -> Array:
    if isinstance(logits, np.ndarray):
        return choose(torch.from_numpy(logits), bitmask, temperature, seed, *options).numpy()
    if is_dtensor(logits):
        # A row's best token may lie on any rank.
        logits, bitmask = (x.full_tensor() if is_dtensor(x) else x for x in (logits, bitmask))
    is_number = isinstance(temperature, (int, float))
    if seed is None and not (is_number and temperature == 0):
        # Drawn in the graph, or the compiler could merge two calls into one.
        seed = torch.randint(2**62, (1,), device=logits.device)
    elif isinstance(seed, int):
        seed = torch.tensor(seed if seed < 2**63 else seed - 2**64, device="cpu")
    return _choose_op(
        logits.detach(),
        torch.as_tensor(bitmask),
        temperature if is_number else 0.0,
        None if is_number else torch.as_tensor(temperature),
        seed if seed is None else torch.as_tensor(seed),
        *_with_tensor_indices(options),
    )


def _with_tensor_indices(options: Options) -> Options:
    vocab_size, indices, bitmask_indices, *rest = options
    return vocab_size, _index_tensor(indices), _index_tensor(bitmask_indices), *rest


def _index_tensor(index: IndexArgument) -> Array:
    if isinstance(index, (list, tuple, range)):
        # Bools and floats keep their type, for the op to refuse.
        has_bools = any([isinstance(entry, bool) for entry in index])
        dtype = torch.bool if has_bools else None if len(index) else torch.int64
        return torch.tensor(list(index), dtype=dtype, device="cpu")
    return index if index is None else torch.as_tensor(index)
