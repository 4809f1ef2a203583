"""Other samplers, each put together as its users run it. They need torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import maskops
from maskops.arrays.library import Array
from maskops.arrays.lookup import is_installed
from maskops.bench.inputs import Step
from maskops.bench.workloads import FILTERS, Workload
from maskops.runtime import internals

_VLLM_BLOCK = 8192


def draw(logits: Array) -> Array:
    """The exponential race, which is how engines sample in torch without synchronising."""
    probabilities = logits.float().softmax(-1)
    return probabilities.div_(probabilities.new_empty(logits.shape).exponential_()).argmax(-1)


def _after_our_mask(step: Step, sample: Callable[[], Array]) -> Callable[[], Array]:
    """A peer with no masking kernel gets the fastest that there is."""

    def run() -> Array:
        maskops.apply_token_bitmask_inplace(step.logits, step.bitmask)
        return sample()

    return sample if step.bitmask is None else run


def _is_compared(workload: Workload) -> bool:
    return bool(workload.filters) and workload.logprobs is None


def bind_torch(workload: Workload, step: Step) -> Callable[[], Array] | None:
    """`topk` where there is a k, and otherwise a sort if top-p needs one."""
    if not _is_compared(workload) or len(FILTERS[workload.filters]) > 1:
        return None
    (temperature, top_k, top_p, min_p), logits = FILTERS[workload.filters][0], step.logits

    def sample() -> Array:
        values, ids = logits, None
        if top_k or top_p < 1:
            values, ids = (
                logits.topk(min(top_k, workload.vocab)) if top_k else logits.sort(descending=True)
            )
        values = values.float() / temperature
        if top_p < 1:
            shares = values.softmax(-1)
            values.masked_fill_(shares.cumsum(-1) - shares >= top_p, -math.inf)
        if min_p:
            values.masked_fill_(values < values.amax(-1, True) + math.log(min_p), -math.inf)
        return draw(values) if ids is None else ids.gather(1, draw(values)[:, None])[:, 0]

    return _after_our_mask(step, sample)


def bind_flashinfer(workload: Workload, step: Step) -> Callable[[], Array] | None:
    """Its quickest call: one setting for the whole batch, and no temperature."""
    if not _is_compared(workload) or len(FILTERS[workload.filters]) > 1:
        return None
    (_, top_k, top_p, min_p), logits = FILTERS[workload.filters][0], step.logits
    sampling = import_module("flashinfer.sampling")

    def sample() -> Array:
        if top_k:
            return sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p)
        if min_p:
            return sampling.min_p_sampling_from_probs(sampling.softmax(logits), min_p)
        return sampling.top_p_sampling_from_probs(sampling.softmax(logits), top_p)

    return _after_our_mask(step, sample)


def bind_vllm(is_seeded: bool, workload: Workload, step: Step) -> Callable[[], Array] | None:
    """The kernels of vLLM's GPU runner, in its order. A seed keeps it from using FlashInfer."""
    import torch

    logits, bitmask, (batch, vocab) = step.logits, step.bitmask, step.logits.shape
    rows = torch.arange(batch + 1, dtype=torch.int32, device=logits.device)
    if workload.suite == "busy":
        bitmask = bitmask.pin_memory()  # vLLM's own copy to pinned memory is hidden, as ours is.
    kernel, grid = internals.vllm_mask_kernel, (batch, -(-vocab // _VLLM_BLOCK))

    def mask() -> None:
        kernel[grid](
            logits, logits.stride(0), rows, rows, bitmask, bitmask.stride(0), vocab, MASK_STRIDE=1
        )

    if workload.task == "mask":
        is_its_call = workload.suite == "busy" or (
            workload.source == "device" and workload.every == 1
        )
        return mask if is_its_call and not is_seeded else None
    if not _is_compared(workload):
        return None
    gumbel, min_p = (import_module(f"vllm.v1.worker.gpu.sample.{n}") for n in ("gumbel", "min_p"))
    filters = import_module("vllm.v1.sample.ops.topk_topp_sampler")
    settings: dict[str, Any] = step.settings
    temperatures = {row.temperature for row in FILTERS[workload.filters]}
    top_k, top_p = settings.get("top_k"), settings.get("top_p")
    top_k = None if top_k is None else torch.where(top_k > 0, top_k.clamp(max=vocab), vocab)
    may_fuse = is_installed("flashinfer") and not is_seeded and 0 not in temperatures

    def sample() -> Array:
        if bitmask is not None:
            mask()
        values = torch.empty_like(logits, dtype=torch.float32).copy_(logits)
        if temperatures - {0, 1}:
            gumbel.apply_temperature(values, rows, settings["temperature"])
        if "min_p" in settings:
            min_p.apply_min_p(values, rows, settings["min_p"])
        if may_fuse and not (top_k is None and top_p is None):
            return filters.flashinfer_sample(values, top_k, top_p).long()
        return gumbel.gumbel_sample(
            filters.apply_top_k_top_p(values, top_k, top_p), rows, settings["temperature"],
            settings["seed"], settings["step"], apply_temperature=False, is_drafting=False,
        )  # fmt: skip

    return sample
