"""The vLLM plugin on the GPU runner's own masker and sampler, with no server, on either device."""

import math
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import keep_busy, masked, needs, random_bitmask

from maskops.integrations.engines.vllm import take_over

pytestmark = needs("vllm")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 50_257 if DEVICE == "cuda" else 1001


def engine(requests, mode=None, stride=1, **options):
    """A masker, a sampler that has admitted these requests, and their batch."""
    if DEVICE == "cpu":
        os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="")
        import vllm.v1.worker.cpu.shm  # noqa: F401  It stands in for CUDA's streams and memory.
    from vllm.sampling_params import SamplingParams
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.states import RequestState
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    rows, device = len(requests), torch.device(DEVICE)
    states = RequestState(rows, 16, 16, 0, VOCAB, device)
    config = SimpleNamespace(speculative_config=None, reasoning_config=None)
    sampler = Sampler(config, rows, VOCAB, device, states, **options)
    masker = StructuredOutputsWorker(VOCAB, stride)
    if mode:
        take_over(masker, sampler, mode)
    batch = InputBatch.make_dummy(rows, rows, InputBuffers(rows, rows, device))
    for name, settings in zip(batch.req_ids, requests, strict=True):
        states.add_request(name, 1, [5], 0, 8)
        sampler.add_request(states.req_id_to_index[name], SamplingParams(**settings))
    states.apply_staged_writes()
    sampler.apply_staged_writes()
    batch.idx_mapping_np = np.array([states.req_id_to_index[name] for name in batch.req_ids])
    batch.idx_mapping = batch.expanded_idx_mapping = torch.tensor(batch.idx_mapping_np).to(device)
    return masker, sampler, batch


def step(masker, sampler, batch, logits, bitmask, constrained):
    logits = logits.clone()
    names = [batch.req_ids[row] for row in constrained]
    masker.apply_grammar_bitmask(logits, batch, names, bitmask[constrained].numpy())
    return sampler(logits, batch)


def inputs(rows, dtype=torch.bfloat16):
    logits = torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(rows)) * 4
    return logits.to(DEVICE, dtype), random_bitmask(rows, VOCAB)


@pytest.mark.parametrize("mode", ["mask", "sample"])
@pytest.mark.parametrize(
    "extra",
    [{}, {"logprobs": 2}, {"logit_bias": dict.fromkeys(range(9), 90.0), "logprobs": 0}],
    ids=str,
)
def test_greedy_tokens_and_logprobs_are_the_engines(mode, extra):
    requests = [{"temperature": 0}, {"temperature": 0, **extra}, {"top_k": 1, "temperature": 2}]
    logits, bitmask = inputs(3, torch.float32)
    for constrained in ([0, 1, 2], [2, 1], []):
        theirs, ours = (
            step(*engine(requests, m), logits, bitmask, constrained) for m in (None, mode)
        )
        assert ours.sampled_token_ids.tolist() == theirs.sampled_token_ids.tolist()
        if extra:
            torch.testing.assert_close(ours.logprobs_tensors[:3], theirs.logprobs_tensors[:3])


def test_each_row_draws_within_its_own_mask_and_filters():
    rows = 200 if DEVICE == "cuda" else 12
    requests = [{"temperature": 2, "top_k": 2 + row % 3 * 40, "seed": row} for row in range(rows)]
    logits, bitmask = inputs(rows)
    constrained = list(range(rows))[::-2]
    ids = step(*engine(requests, "sample"), logits, bitmask, constrained).sampled_token_ids
    logits[constrained] = masked(logits, bitmask)[constrained]
    ranks = (logits > logits.gather(1, ids)).sum(1).tolist()
    assert all(rank < request["top_k"] for rank, request in zip(ranks, requests, strict=True))
    assert max(ranks) > 2


def test_rows_with_no_token_give_the_engines_token():
    logits, bitmask = inputs(3)
    bitmask[0], logits[1] = 0, math.nan
    theirs, ours = (
        step(*engine([{"temperature": 0}] * 3, mode), logits, bitmask, [0, 2]).sampled_token_ids
        for mode in (None, "sample")
    )
    assert ours[::2].tolist() == theirs[::2].tolist()
    assert ours[1] == 0  # For NaN, the engine's own answer depends on the device.


def test_drafts_take_their_rows_from_the_device():
    """The host still counts three logits for each request, and the last two are left over."""
    masker, _, batch = engine([{}] * 3, "sample", stride=3)
    batch.num_draft_tokens, batch.cu_num_logits_np = 6, np.array([0, 3, 6, 9])
    batch.cu_num_logits = torch.tensor([0, 2, 5, 7], dtype=torch.int32, device=DEVICE)
    logits, bitmask = inputs(9)
    expected, rows = logits.clone(), [5, 6, 0, 1]
    expected[rows] = masked(logits[rows], bitmask[[0, 1, 3, 4]])
    masker.apply_grammar_bitmask(logits, batch, batch.req_ids[::-2], bitmask[:6].numpy())
    assert torch.equal(logits, expected)


def test_processed_logprobs_keep_the_engines_sampler():
    masker, sampler, _ = engine([{}], logprobs_mode="processed_logprobs")
    assert take_over(masker, sampler, "sample") == "mask"
    assert "sample" not in vars(sampler)


@needs("gpu")
@pytest.mark.parametrize("drafts", [0, 1])
def test_a_step_does_not_wait_for_the_model(drafts):
    requests = [{"temperature": 1 + row / 100, "top_p": 0.9} for row in range(100)]
    masker, sampler, batch = engine(requests, "sample", stride=1 + drafts)
    batch.num_draft_tokens, (logits, bitmask) = drafts, inputs(100)

    def run():
        masked, words = logits.clone(), bitmask[: 50 * (1 + drafts)].numpy()
        masker.apply_grammar_bitmask(masked, batch, batch.req_ids[::2], words)
        return sampler(masked, batch).sampled_token_ids

    expected = run()
    model = keep_busy(0.5)
    ids = run()
    assert not model.query()
    assert torch.equal(ids, expected)
