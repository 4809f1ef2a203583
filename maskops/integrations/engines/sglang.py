"""The SGLang plugin, as hooks around the engine's own functions."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from maskops.arrays.library import Array
from maskops.integrations.engines.startup import Engine, Mode
from maskops.integrations.engines.step import Step
from maskops.runtime import internals

SGLANG = Engine(
    "sglang",
    "srt",
    "1.0.1",
    {
        "mask": {
            "constrained/base_grammar_backend.py:GrammarMask.apply": 0x5DFEBD36,
            "constrained/llguidance_backend.py:GuidanceGrammar.move_vocab_mask": 0xE22BA79A,
            "constrained/xgrammar_backend.py:XGrammarGrammar.move_vocab_mask": 0xE22BA79A,
            "model_executor/model_runner.py:ModelRunner.init_sampling_pipeline": 0xF86E9A8E,
            "sampling/grammar_mask.py:build_grammar_mask": 0xB21C5880,
            "sampling/grammar_mask.py:build_verify_grammar_mask": 0x80DE3D61,
        },
        "sample": {
            "layers/sampler.py:Sampler.forward": 0x03DC5782,
            "sampling/sampling_pipeline.py:SamplingPipeline.sample": 0x2F9B771B,
            "sampling/sampling_pipeline.py:_adjust_before_watermark": 0x901E800D,
            "sampling/sampling_pipeline.py:_adjust_after_watermark": 0x125D42F9,
        },
    },
)
_SAMPLER_MODULE = "sglang.srt.layers.sampler"


def register() -> None:
    """The `sglang.srt.plugins` entry point."""
    mode = SGLANG.mode()
    if mode is None:
        return
    registry = import_module("sglang.srt.plugins.hook_registry")
    for target, hook in Hooks(mode).by_target().items():
        registry.HookRegistry.register(f"sglang.srt.{target}", hook, registry.HookType.AROUND)


class Hooks:
    """Each takes the engine's own function, and then that function's arguments."""

    def __init__(self, mode: Mode) -> None:
        self._mode, self._step = mode, Step()
        self._is_warm = self._may_hold = False

    def by_target(self) -> dict[str, Callable[..., Any]]:
        hooks: dict[str, Callable[..., Any]] = {
            "constrained.base_grammar_backend.GrammarMask.apply": self.apply_mask,
            # A bitmask stays on the host, for us to upload beside the model.
            "constrained.llguidance_backend.GuidanceGrammar.move_vocab_mask": _stay_on_host,
            "constrained.xgrammar_backend.XGrammarGrammar.move_vocab_mask": _stay_on_host,
            "sampling.grammar_mask.build_verify_grammar_mask": _build_on_host,
            "model_executor.model_runner.ModelRunner.init_sampling_pipeline": self.warm_up,
        }
        if self._mode == "sample":
            hooks["sampling.sampling_pipeline.SamplingPipeline.sample"] = self.run_pipeline
            hooks["layers.sampler.Sampler.forward"] = self.sample
        return hooks

    def warm_up(self, original: Callable[..., None], runner: Any) -> None:
        import torch

        original(runner)
        if not self._is_warm:  # A draft model has a runner too.
            self._is_warm, mode = True, self._mode if _can_replace(runner.sampler) else "mask"
            SGLANG.warm_up(mode, runner.model_config.vocab_size, [torch.float32], runner.device)

    def apply_mask(self, original: Callable[..., None], mask: Any, logits: Array) -> None:
        import torch

        words = mask.vocab_mask
        if words is None or words.dtype != torch.int32:  # outlines gives a bool for each token.
            original(
                type(mask)(mask.grammar, None if words is None else words.to(logits.device)), logits
            )
            return
        self._step.hold(logits, words, non_blocking=True)  # Each step has a new bitmask.
        if not self._may_hold:
            self._step.apply_mask()

    def run_pipeline(
        self, original: Callable[..., Array], pipeline: Any, logits_output: Any, forward_batch: Any,
        **options: Any,
    ) -> Array:  # fmt: skip
        """The mask may wait for the draw if only a bias comes between, as that leaves -inf be."""
        facts = forward_batch.sampling_info.facts
        self._may_hold = _can_replace(pipeline.sampler) and not (
            facts.custom_logit_processor
            or facts.sanitize
            or pipeline.watermark is not None
            or options["observer"] is not None
            or options["graph_token_ids"] is not None
        )
        try:
            return original(pipeline, logits_output, forward_batch, **options)
        finally:
            self._may_hold = False

    def sample(
        self, original: Callable[..., Array], sampler: Any, logits_output: Any, sampling_info: Any,
        return_logprob: bool, top_logprobs_nums: Any, token_ids_logprobs: Any, positions: Array,
        *, logprob_logits: Array | None = None,
    ) -> Array:  # fmt: skip
        wants_kept_set = sampling_info.sampling_mask_batch_indices is not None
        if wants_kept_set or logprob_logits is not None or not _can_replace(sampler):
            self._step.apply_mask()
            return original(
                sampler, logits_output, sampling_info, return_logprob, top_logprobs_nums,
                token_ids_logprobs, positions, logprob_logits=logprob_logits,
            )  # fmt: skip
        logits = logits_output.next_token_logits
        if return_logprob:
            self._step.apply_mask()
        ids = self._step.draw(logits, **_settings(sampling_info, positions))
        if return_logprob:
            if not import_module(_SAMPLER_MODULE).SGLANG_RETURN_ORIGINAL_LOGPROB:
                logits = (
                    logits
                    if sampling_info.facts.all_greedy
                    else logits / sampling_info.temperatures
                )
            sampler.output_logprob_processor.compute_logprobs(
                logits.log_softmax(-1), top_logprobs_nums, token_ids_logprobs, ids
            ).write_output_to(logits_output)
        internals.sglang_sync_token_ids(sampler, ids, sampling_info)
        return ids


def _stay_on_host(original: Callable[..., Array], vocab_mask: Array, device: Any) -> Array:
    return vocab_mask


def _build_on_host(original: Callable[..., Any], **options: Any) -> Any:
    return original(**options | {"device": "cpu"})


def _can_replace(sampler: Any) -> bool:
    """On-policy training needs the engine's own rounding, and subclasses draw their own way."""
    is_own = type(sampler) is import_module(_SAMPLER_MODULE).Sampler
    return is_own and sampler.rl_on_policy_target is None and not sampler.use_ascend_backend


def _settings(info: Any, positions: Array) -> dict[str, Any]:
    """A greedy row among others has a top-k of 1."""
    facts = info.facts
    if facts.all_greedy:
        return {"temperature": 0.0}
    return {
        "temperature": info.temperatures.view(-1),
        "top_k": info.top_ks if facts.need_top_k else None,
        "top_p": info.top_ps if facts.need_top_p else None,
        "min_p": info.min_ps if facts.need_min_p else None,
        "top_p_after": (),
        "seed": info.sampling_seeds,
        "step": 0 if info.sampling_seeds is None else positions,
    }
