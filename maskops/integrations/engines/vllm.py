"""The vLLM plugin. vLLM has no hooks, so it replaces two methods of a worker's own objects."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import numpy as np

from maskops.arrays.library import Array
from maskops.arrays.lookup import adopted, layout_of
from maskops.integrations.engines.startup import Engine, Mode
from maskops.integrations.engines.step import Step
from maskops.ops.masking import apply_token_bitmask_inplace

VLLM = Engine(
    "vllm",
    "v1/worker",
    "0.36.0",
    {
        "mask": {
            "worker_base.py:WorkerWrapperBase.init_device": 0x28EDC0D6,
            "gpu/model_runner.py:GPUModelRunner.sample": 0x6B609CAF,
            "gpu/structured_outputs.py:StructuredOutputsWorker.apply_grammar_bitmask": 0xE1CA46AF,
            "cpu/standalone_model_runner.py:StandaloneCPUModelRunner.sample": 0x5A837369,
            "cpu/structured_outputs.py:CPUStructuredOutputsWorker.apply_grammar_bitmask": (
                0xB6B2395D
            ),
        },
        "sample": {
            "gpu/sample/sampler.py:Sampler.__call__": 0xD9E03250,
            "gpu/sample/sampler.py:Sampler.apply_sampling_params": 0xB5504C2A,
            "gpu/sample/sampler.py:Sampler.sample": 0x347D0EB5,
            "gpu/sample/states.py:SamplingStates.add_request": 0x3479A7D4,
            "cpu/sampler.py:CPUSampler.__call__": 0x2AFC6A4D,
            "cpu/sampler.py:CPUSampler.apply_sampling_params": 0x83505E92,
            "cpu/sampler.py:CPUSampler.sample": 0x371621D6,
            "cpu/sampler.py:CPUSamplingStates.add_request": 0x4E009CD8,
        },
    },
)
_OWN_SAMPLERS = (
    "vllm.v1.worker.gpu.sample.sampler.Sampler",
    "vllm.v1.worker.cpu.sampler.CPUSampler",
)
_UNCONSTRAINED = -(2**30)


def register() -> None:
    """The `vllm.general_plugins` entry point. A worker calls it before it has a model runner."""
    mode = VLLM.mode()
    if mode is None:
        return

    def on_device_ready(_: None, worker: Any) -> None:
        _after(worker.model_runner, "load_model", lambda *_: _serve(worker.model_runner, mode))

    wrapper = import_module("vllm.v1.worker.worker_base").WorkerWrapperBase
    _after(wrapper, "init_device", on_device_ready)


def _after(owner: Any, method: str, action: Callable[..., None]) -> None:
    """Calls `action` with each result of the method, and its positional arguments."""
    original = getattr(owner, method)

    @wraps(original)
    def followed(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        action(result, *arguments)
        return result

    setattr(owner, method, followed)


def _serve(runner: Any, mode: Mode) -> None:
    import torch

    if runner.structured_outputs_worker is None:  # It embeds, or is an early pipeline stage.
        return
    mode = take_over(runner.structured_outputs_worker, runner.sampler, mode)
    dtypes = [runner.model_config.head_dtype, *[torch.float32] * (mode == "sample")]
    VLLM.warm_up(mode, runner.vocab_size, dtypes, runner.device)


def take_over(masker: Any, sampler: Any, mode: Mode) -> Mode:
    """Gives the mode in effect, which is "mask" if only the engine's own sampler will do."""
    step = Step() if mode == "sample" and _can_replace(sampler) else None
    if step:
        sampler.sample = _Sampler(sampler, step).sample
    may_hold = step and not sampler.compute_nans  # The count is taken after the mask.
    masker.apply_grammar_bitmask = _Masker(masker.mask_stride, step if may_hold else None).apply
    return "sample" if step else "mask"


def _can_replace(sampler: Any) -> bool:
    """Subclasses watermark or draw their own way, and the rest needs the filtered logits."""
    return f"{type(sampler).__module__}.{type(sampler).__name__}" in _OWN_SAMPLERS and not (
        sampler.logprobs_mode.startswith("processed")
        or sampler.return_sampling_mask
        or sampler.use_fp64_gumbel
    )


class _Masker:
    def __init__(self, stride: int, step: Step | None) -> None:
        self._stride, self._step = stride, step

    def apply(
        self, logits: Array, input_batch: Any, grammar_req_ids: list[str], grammar_bitmask: Array
    ) -> None:
        """Each constrained request owns `stride` bitmask rows, one for each draft position."""
        if not grammar_req_ids:
            return
        first_rows = {request: self._stride * n for n, request in enumerate(grammar_req_ids)}
        requests = input_batch.req_ids
        has_drafts = self._stride > 1 and input_batch.num_draft_tokens
        if has_drafts or len(logits) != len(requests):
            starts = [first_rows.get(request, _UNCONSTRAINED) for request in requests]
            rows = _rows_of_drafts(starts, input_batch.cu_num_logits, len(logits))
            apply_token_bitmask_inplace(logits, grammar_bitmask, bitmask_indices=rows)
            return
        is_paired = self._stride == 1 and grammar_req_ids == requests
        rows = None if is_paired else [first_rows.get(request, -1) for request in requests]
        mask = self._step.hold if self._step else apply_token_bitmask_inplace
        mask(logits, grammar_bitmask, bitmask_indices=rows)


def _rows_of_drafts(first_rows: list[int], cu_num_logits: Array, logits_rows: int) -> Array:
    """Each logits row's bitmask row, or -1. It is worked out on the device, as adaptive
    verification trims `cu_num_logits` there, and may leave rows past its end."""
    layout = layout_of(cu_num_logits)
    from_host = np.array([*first_rows, _UNCONSTRAINED, *range(logits_rows)], np.int32)
    placed = adopted(from_host, layout.library, layout.device)
    firsts, rows = placed.split([len(first_rows) + 1, logits_rows])
    requests = layout.library.module.searchsorted(cu_num_logits[1 : len(firsts)], rows, right=True)
    return (firsts - cu_num_logits[: len(firsts)])[requests].add_(rows).clamp_min_(-1)


class _Sampler:
    def __init__(self, sampler: Any, step: Step) -> None:
        self._sampler, self._step = sampler, step
        self._context = import_module(type(sampler).__module__).LogitsContext
        states = sampler.sampling_states
        self._settings = {
            name: _on_host(getattr(states, name))
            for name in ("temperature", "top_k", "top_p", "min_p")
        }
        self._unfiltered = {"top_k": states.vocab_size, "top_p": 1, "min_p": 0}
        self._seeds = _on_host(states.seeds)

        # vLLM's own flag for a request that needs processing is also set by a mere temperature.
        stages = *sampler.logits_processors, sampler.thinking_budget_state
        self._edits = np.zeros((states.max_num_reqs, len(stages)), bool)
        for stage, flags in zip(stages, self._edits.T, strict=True):
            _after(
                stage, "add_request", lambda edits, slot, *_, own=flags: own.put(slot, bool(edits))
            )

    def sample(
        self, logits: Array, expanded_idx_mapping: Array, idx_mapping: Array, idx_mapping_np: Array,
        pos: Array, input_ids: Array, expanded_local_pos: Array, seq_lens_upper_bound_np: Array,
        return_logprobs: bool = False,
    ) -> tuple[Array, Array]:  # fmt: skip
        batch = {
            "expanded_idx_mapping": expanded_idx_mapping,
            "idx_mapping": idx_mapping,
            "idx_mapping_np": idx_mapping_np,
            "pos": pos,
            "input_ids": input_ids,
            "expanded_local_pos": expanded_local_pos,
            "seq_lens_upper_bound_np": seq_lens_upper_bound_np,
        }
        sampler, slots = self._sampler, idx_mapping_np
        is_edited, is_row_each = self._edits[slots].any(), len(logits) == len(slots)
        if is_edited or return_logprobs or not is_row_each:
            self._step.apply_mask()
        if not is_row_each:
            return type(sampler).sample(sampler, logits, **batch, return_logprobs=return_logprobs)
        if is_edited:  # On a copy, as the caller reads its raw log-probabilities from the original.
            context = self._context(**batch)
            logits = logits.clone() if logits.itemsize == 4 else logits.float()
            for processor in sampler.logits_processors:
                logits = processor.apply(logits, context)
            sampler.thinking_budget_state.apply(logits, context)
        return self._step.draw(logits, **self._settings_of(slots, pos)), logits

    def _settings_of(self, slots: Array, positions: Array) -> dict[str, Any]:
        """From the host's copies: one hidden upload costs the GPU less than five gathers."""
        settings: dict[str, Any] = {}
        for name, column in self._settings.items():
            values = column[slots]
            if (values != values[0]).any():
                settings[name] = values
            elif values[0] != self._unfiltered.get(name):
                settings[name] = values[0].item()
        if self._settings["temperature"][slots].any():
            settings.update(seed=self._seeds[slots], step=positions, top_p_after=("min_p", "top_k"))
        return settings


def _on_host(state: Any) -> Array:
    """The GPU runner's states have a NumPy side; the CPU runner's are tensors."""
    return state.np if hasattr(state, "np") else state.numpy()
