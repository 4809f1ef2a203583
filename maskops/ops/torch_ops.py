"""The calls as torch.library ops, for torch.compile, other tracers, and tensor subclasses.

Only such calls import this module, so eager calls on plain tensors never pay for the dispatcher.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from maskops.arrays.library import Array
from maskops.arrays.torch import forbid, records_gradients
from maskops.contract.options import Options
from maskops.contract.sampling import Sampled, features_of
from maskops.dispatch.calls import NOT_RUN, run_call
from maskops.dispatch.selector import select
from maskops.ops.sharding import is_dtensor, local_call
from maskops.runtime.internals import is_in_func_transform, keep_from_dynamo

# After a graph break dynamo would compile our eager path piece by piece, and inductor does not
# keep what kernels rely on there, such as pinned memory.
keep_from_dynamo(run_call, select)

_OPTIONS = (
    "SymInt? vocab_size, Tensor? indices, Tensor? bitmask_indices, SymInt vocab_offset, "
    "bool non_blocking, SymInt? masked_count, str? backend"
)
_SAMPLE = (
    "Tensor logits, Tensor? bitmask, Scalar temperature, Tensor? temperatures, Tensor? seed, "
    f"{_OPTIONS}, Scalar? top_k=None, Tensor? top_ks=None, Scalar? top_p=None, "
    "Tensor? top_ps=None, Scalar? min_p=None, Tensor? min_ps=None, Scalar step=0, "
    "Tensor? steps=None, Scalar? seed_number=None, str top_p_after='top_k', Tensor? nonce=None"
)


def _define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: Any
) -> tuple[Any, Any]:
    """The op, and a twin for inputs from the host, which inductor keeps out of CUDA graphs."""
    mutates = ("logits",) if "(a!)" in schema else ()
    twins = []
    for suffix, extra in (("", ()), ("_from_host", (torch.Tag.cudagraph_unsafe,))):
        op = torch.library.custom_op(
            f"maskops::{name}{suffix}", run, mutates_args=mutates, schema=schema, tags=tags + extra
        )
        op.register_fake(fake)
        twins.append(op)
    return twins[0], twins[1]


def _run(*arguments: Any) -> Any:
    result = run_call(*arguments)
    assert result is not NOT_RUN, "an op's kernel runs below every tracer, on plain tensors"
    return result


def _mask(logits: Array, bitmask: Array, *options: Any) -> None:
    _run(None, (), logits, bitmask, *options)


def _masked(logits: Array, bitmask: Array, *options: Any) -> Array:
    masked = logits.clone(memory_format=torch.contiguous_format)
    _mask(masked, bitmask, *options)
    return masked


def _sample(
    logits: Array, bitmask: Array, temperature: float, temperatures: Array, seed: Array,
    *rest: Any, logprobs: int | None = None, logprobs_after: str = "mask",
) -> Any:  # fmt: skip
    options, settings = rest[: len(Options._fields)], rest[len(Options._fields) :]

    def draw(
        top_k: Any = None, top_ks: Array = None, top_p: Any = None, top_ps: Array = None,
        min_p: Any = None, min_ps: Array = None, step: Any = 0, steps: Array = None,
        seed_number: Any = None, top_p_after: str = "top_k", nonce: Array = None,
    ) -> Any:  # fmt: skip
        numbers = temperature, top_k, top_p, min_p, seed_number, step
        tensors = temperatures, top_ks, top_ps, min_ps, seed, steps
        given = [
            number if tensor is None else tensor
            for number, tensor in zip(numbers, tensors, strict=True)
        ]
        features = features_of(*given[:4], logprobs=logprobs)  # type: ignore[misc]
        keywords = *given, top_p_after.split(), logprobs, logprobs_after
        return _run(features, keywords, logits, bitmask, *options)

    return draw(*settings)


def _sample_with_logprobs(count: int, after: str, *arguments: Any) -> tuple[Array, ...]:
    return tuple(_sample(*arguments, logprobs=count, logprobs_after=after))


def _fake_ids(logits: Array, *arguments: Any) -> Array:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


def _fake_logprobs(count: int, after: str, logits: Array, *arguments: Any) -> tuple[Array, ...]:
    shapes, dtypes = (logits.shape[:-1], (*logits.shape[:-1], count)), (torch.int64, torch.float32)
    return tuple(logits.new_empty(shape, dtype=dtype) for shape in shapes for dtype in dtypes)


_RANDOM = torch.Tag.nondeterministic_seeded
_MASK_OPS = _define(
    "apply_token_bitmask_inplace",
    f"(Tensor(a!) logits, Tensor bitmask, {_OPTIONS}) -> ()",
    _mask,
    lambda *arguments: None,
)
_MASKED_OPS = _define(
    "apply_token_bitmask",
    f"(Tensor logits, Tensor bitmask, {_OPTIONS}) -> Tensor",
    _masked,
    lambda logits, *arguments: logits.new_empty(logits.shape),
)
_SAMPLE_OPS = _define("masked_sample", f"({_SAMPLE}) -> Tensor", _sample, _fake_ids, _RANDOM)
_LOGPROBS_OPS = _define(
    "masked_sample_with_logprobs",
    f"(SymInt logprobs, str logprobs_after, {_SAMPLE}) -> (Tensor, Tensor, Tensor, Tensor)",
    _sample_with_logprobs,
    _fake_logprobs,
    _RANDOM,
)


def mask(logits: Array, bitmask: Array, options: Options) -> None:
    if isinstance(logits, np.ndarray):  # dynamo traces NumPy code too.
        logits = torch.from_numpy(logits)
    is_recorded = records_gradients(logits)
    if is_dtensor(logits):
        if is_recorded:
            marks = torch.zeros_like(logits, memory_format=torch.contiguous_format)
            mask(marks, bitmask, options)
            forbid(logits, marks)
            return
        shard, bitmask, options = local_call(logits, bitmask, options)
        mask(shard, bitmask, options)
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(logits)
        return
    arguments = torch.as_tensor(bitmask), *_with_tensor_indices(options)
    from_host = _has_host_input(logits, arguments)
    if is_recorded or is_in_func_transform() or torch.jit.is_tracing():
        # None of these can follow a write that a custom op makes.
        forbid(logits, _MASKED_OPS[from_host](torch.zeros_like(logits), *arguments))
    else:
        _MASK_OPS[from_host](logits, *arguments)


def sample(
    logits: Array, bitmask: Array, options: Options, temperature: Any, top_k: Any, top_p: Any,
    min_p: Any, seed: Any, step: Any, top_p_after: Any, logprobs: Any, logprobs_after: Any,
) -> Any:  # fmt: skip
    is_numpy = isinstance(logits, np.ndarray)
    logits = torch.from_numpy(logits) if is_numpy else logits
    if is_dtensor(logits):
        # A row's best token may lie on any rank.
        logits, bitmask = (x.full_tensor() if is_dtensor(x) else x for x in (logits, bitmask))
    if isinstance(top_p_after, str):
        raise ValueError(f"top_p_after is {top_p_after!r}; expected a tuple of 'top_k' and 'min_p'")
    is_greedy = isinstance(temperature, (int, float)) and temperature == 0
    temperature, temperatures = _number_or_tensor(temperature)
    seed_number, seeds = _number_or_tensor(seed)
    step, steps = _number_or_tensor(step)
    arguments = (
        logits.detach(),
        None if bitmask is None else torch.as_tensor(bitmask),
        0.0 if temperatures is not None else temperature,
        temperatures,
        seeds,
        *_with_tensor_indices(options),
        *_number_or_tensor(top_k, 0),
        *_number_or_tensor(top_p, 1.0),
        *_number_or_tensor(min_p, 0.0),
        0 if steps is not None else step,
        steps,
        seed_number,
        " ".join(top_p_after),
        # A compiler merges calls with equal arguments, but never two empty tensors.
        torch.empty(0, device=logits.device) if seed is None and not is_greedy else None,
    )
    is_fixed_draw = seed_number is not None and steps is None and not is_greedy
    from_host = 1 if is_fixed_draw else _has_host_input(logits, arguments)
    if logprobs is None:
        ids = _SAMPLE_OPS[from_host](*arguments)
        return ids.numpy() if is_numpy else ids
    arrays = _LOGPROBS_OPS[from_host](logprobs, logprobs_after, *arguments)
    return Sampled(*[array.numpy() if is_numpy else array for array in arrays])


def _has_host_input(logits: Array, arguments: tuple[Any, ...]) -> int:
    """0 or 1, as the dynamo of torch 2.11 cannot index with a bool."""
    places = [value.device for value in arguments if isinstance(value, torch.Tensor)]
    return 1 if any([place != logits.device for place in places]) else 0


def _with_tensor_indices(options: Options) -> tuple[Any, ...]:
    return options[0], _tensor(options.indices), _tensor(options.bitmask_indices), *options[3:]


def _number_or_tensor(value: Any, off: float | None = None) -> tuple[Any, Array]:
    if value is None or isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return _signed(value), None
    if isinstance(value, (list, tuple, range)):
        value = [off if entry is None else _signed(entry) for entry in value]
    return None, _tensor(value)


def _signed(value: Any) -> Any:
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def _tensor(values: Any) -> Array:
    if isinstance(values, (list, tuple, range)):
        # Bools and floats keep their type, for the op to refuse.
        has_bools = any([isinstance(entry, bool) for entry in values])
        dtype = torch.bool if has_bools else None if len(values) else torch.int64
        return torch.tensor(list(values), dtype=dtype, device="cpu")
    return values if values is None else torch.as_tensor(values)
