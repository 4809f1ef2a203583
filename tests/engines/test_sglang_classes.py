"""The SGLang hooks around its own pipeline, masks and sampler, with no server, on either device."""

import math
import pkgutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import keep_busy, masked, needs, random_bitmask

from maskops.integrations.engines.sglang import Hooks

pytestmark = needs("sglang")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB, ROWS = 50_257, 40


class Grammar:
    finished = False

    def __init__(self, words):
        self.words = words

    def is_terminated(self):
        return False

    def allocate_vocab_mask(self, vocab_size, batch_size, device):
        shape = batch_size, len(self.words)
        return torch.full(shape, -1, dtype=torch.int32, pin_memory=DEVICE == "cuda")

    def fill_vocab_mask_batched(self, entries, vocab_mask):
        for row, grammar in entries:
            vocab_mask[row] = grammar.words

    def move_vocab_mask(self, vocab_mask, device):
        return vocab_mask


@pytest.fixture
def step(monkeypatch):
    """Runs the pipeline with the hooks in place. Every second row is constrained."""
    import launch_sglang  # noqa: F401
    from sglang.srt.layers import sampler as module
    from sglang.srt.sampling.sampling_pipeline import SamplingPipeline

    for target, hook in Hooks("sample").by_target().items():
        if target.endswith(("GrammarMask.apply", "Pipeline.sample", "Sampler.forward")):
            owner, _, name = f"sglang.srt.{target}".rpartition(".")
            hooked = partial(hook, getattr(pkgutil.resolve_name(owner), name))
            monkeypatch.setattr(
                pkgutil.resolve_name(owner), name, lambda *a, f=hooked, **k: f(*a, **k)
            )
    sampler = module.Sampler.__new__(module.Sampler)  # Its own start needs process groups.
    torch.nn.Module.__init__(sampler)
    vars(sampler).update(rl_on_policy_target=None, use_ascend_backend=False, tp_sync_group=None)
    monkeypatch.setattr(module.dist, "get_world_size", lambda group: 1)
    pipeline = SamplingPipeline(sampler=sampler, watermark=None)

    def column(value, dtype=torch.float32):
        return torch.full((ROWS,), value, dtype=dtype, device=DEVICE)

    def run(logits, bitmask, top_k, temperature=1.0, position=3, bias=None):
        facts = {"all_greedy": top_k == 1, "need_top_k": True, "need_top_p": True}
        facts |= dict.fromkeys(["need_min_p", "custom_logit_processor", "sanitize"], False)
        info = SimpleNamespace(
            facts=SimpleNamespace(**facts), temperatures=column(temperature)[:, None],
            top_ks=column(top_k, torch.int32), top_ps=column(0.99), logit_bias=bias, penalties=None,
            sampling_seeds=column(7, torch.int64), sampling_mask_batch_indices=None, device=DEVICE,
            grammars=[None if row % 2 else Grammar(bitmask[row]) for row in range(ROWS)],
            vocab_size=VOCAB,
        )  # fmt: skip
        batch = SimpleNamespace(
            sampling_info=info, return_logprob=False, top_logprobs_nums=None,
            token_ids_logprobs=None, positions=column(position, torch.int64),
            forward_mode=SimpleNamespace(is_decode=lambda: True),
        )  # fmt: skip
        output = SimpleNamespace(next_token_logits=logits.clone())
        return pipeline.sample(output, batch, observer=None, graph_token_ids=None)

    return run


def inputs():
    logits = torch.randn(ROWS, VOCAB, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    bitmask = random_bitmask(ROWS, VOCAB)
    bitmask[1::2] = -1
    return logits, bitmask


def test_greedy_rows_take_the_best_allowed_token_after_a_bias(step):
    logits, bitmask = inputs()
    bitmask[2], logits[3] = 0, math.nan
    bias = SimpleNamespace(apply=lambda logits, rows_per_request: logits[:, :6].add_(90))
    ids = step(logits, bitmask, top_k=1, bias=bias)
    bias.apply(logits, 1)
    assert ids.tolist() == masked(logits, bitmask).argmax(1).tolist()


def test_draws_follow_the_mask_the_filters_and_the_position(step):
    logits, bitmask = inputs()
    first, again, later = (step(logits, bitmask, 30, 2.0, position) for position in (3, 3, 4))
    assert first.tolist() == again.tolist() != later.tolist()
    logits = masked(logits, bitmask)
    assert (
        0
        < (logits > logits.gather(1, torch.stack([first, later], 1)).amin(1, True)).sum(1).max()
        < 30
    )


@needs("gpu")
def test_a_step_does_not_wait_for_the_model(step):
    arguments = *inputs(), 30
    expected = step(*arguments)
    model = keep_busy(0.5)
    ids = step(*arguments)
    assert not model.query()
    assert torch.equal(ids, expected)
