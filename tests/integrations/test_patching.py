"""Real decoding through each patched library. The `hub` tests download a 270 MB model."""

import importlib
import json
import re
import string

import numpy as np
import pytest
import torch
from support import DEVICES, example, masked, needs, random_bitmask

import maskops
from maskops.dispatch import caches

pytestmark = needs("transformers", "xgrammar", "llguidance")
PROMPT = "Describe the capital of Japan in JSON."


def with_and_without(patch, generate):
    """The result, once it is seen to be the same, and to have come from our kernels."""
    plain = generate()
    assert not caches.plans
    with patch():
        patched = generate()
        assert caches.plans
    assert patched == plain
    return patched


def greedy(model, inputs, processor, **options):
    output = model.generate(
        inputs, logits_processor=[processor], max_new_tokens=99, do_sample=False, **options
    )
    return output[:, inputs.shape[1] :].tolist()


def through_xgrammar(model, info, inputs, **options):
    import xgrammar
    from xgrammar.contrib.hf import LogitsProcessor

    schema = example("generate_json").CITY
    grammar = xgrammar.GrammarCompiler(info).compile_json_schema(schema, any_whitespace=False)
    return with_and_without(
        maskops.patch_xgrammar, lambda: greedy(model, inputs, LogitsProcessor(grammar), **options)
    )


@pytest.mark.hub
def test_xgrammar_in_generate(pretrained):
    import xgrammar

    model, tokenizer = pretrained
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
    inputs = tokenizer(PROMPT, return_tensors="pt").input_ids.to(model.device)
    (tokens,) = through_xgrammar(model, info, inputs)
    assert "coastal" in json.loads(tokenizer.decode(tokens, skip_special_tokens=True))


@pytest.mark.parametrize("device", DEVICES)
def test_xgrammar_in_generate_on_a_batch_with_random_weights(device):
    import transformers
    import xgrammar

    pieces = ["", *string.ascii_letters, *'{}":, ']
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(pieces), n_embd=32, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval().to(device)
    info = xgrammar.TokenizerInfo(pieces, stop_token_ids=[0])
    inputs = torch.randint(1, len(pieces), (3, 4), device=device)
    for row in through_xgrammar(model, info, inputs, eos_token_id=0, pad_token_id=0):
        assert "coastal" in json.loads("".join(pieces[token] for token in row))


@pytest.mark.hub
def test_llguidance_in_generate(pretrained):
    import llguidance.hf
    import llguidance.torch

    model, tokenizer = pretrained
    inputs = tokenizer(PROMPT, return_tensors="pt").input_ids.to(model.device)
    vocabulary = llguidance.hf.from_tokenizer(tokenizer, model.config.vocab_size)

    def generate():
        grammar = llguidance.LLMatcher.grammar_from_regex("[A-Z][a-z]{3,8}, [0-9]{2}")
        matcher = llguidance.LLMatcher(vocabulary, grammar)
        bitmask = llguidance.torch.allocate_token_bitmask(1, vocabulary.vocab_size)

        def process(tokens, scores):
            if tokens.shape != inputs.shape:
                matcher.consume_token(tokens[0, -1].item())
            llguidance.torch.fill_next_token_bitmask(matcher, bitmask)
            llguidance.torch.apply_token_bitmask_inplace(scores, bitmask.to(scores.device))
            return scores

        return tokenizer.decode(greedy(model, inputs, process)[0], skip_special_tokens=True)

    assert re.fullmatch(r"\w+, \d\d", with_and_without(maskops.patch_llguidance, generate))


@needs("outlines")
@pytest.mark.hub
@pytest.mark.parametrize("backend", ["outlines_core", "llguidance", "xgrammar"])
def test_the_outlines_library(pretrained, backend):
    import outlines

    model = outlines.from_transformers(*pretrained)
    patch = getattr(maskops, f"patch_{backend.removesuffix('_core')}")

    def generate():
        date = outlines.types.Regex("[0-9]{4}-[0-9]{2}")
        options = {"backend": backend, "max_new_tokens": 12, "do_sample": False}
        return model.batch(["The moon landing was in ", "It is now "], date, **options)

    assert all(re.fullmatch(r"\d{4}-\d\d", text) for text in with_and_without(patch, generate))


@needs("outlines_core", "numba")
@pytest.mark.parametrize("kernels", ["llguidance.numpy", "outlines_core.kernels.numpy"])
def test_numpy_kernels_give_the_same_logits(kernels):
    def run():
        logits = np.arange(2 * 70, dtype=np.float32).reshape(2, 70)  # Wider than the mask.
        module = importlib.import_module(kernels)
        module.apply_token_bitmask_inplace(logits, mask=random_bitmask(2, 64).numpy())
        return logits.tolist()

    patch = maskops.patch_llguidance if "llguidance" in kernels else maskops.patch_outlines
    assert -np.inf in with_and_without(patch, run)[0]


@pytest.mark.parametrize("device", DEVICES)
def test_xgrammars_callers_may_pass_spare_rows_and_int16_indices(device):
    import xgrammar

    logits, bitmask = torch.zeros(2, 64, device=device), random_bitmask(5, 64).to(device)
    first, second = logits.clone(), logits.clone()
    indices = torch.tensor([0, 1], dtype=torch.int16, device=device)
    with maskops.patch_xgrammar():
        xgrammar.apply_token_bitmask_inplace(first, bitmask)
        xgrammar.apply_token_bitmask_inplace(second, bitmask, indices=indices)
    assert first.tolist() == second.tolist() == masked(logits, bitmask[:2]).tolist()
    with pytest.raises(ValueError, match="2 rows and bitmask has 5"):
        maskops.apply_token_bitmask_inplace(logits, bitmask)


def test_patches_can_be_undone_in_any_order():
    import xgrammar

    original = xgrammar.apply_token_bitmask_inplace
    first, second = maskops.patch_xgrammar(), maskops.patch_xgrammar()
    assert xgrammar.matcher.apply_token_bitmask_inplace is maskops.apply_token_bitmask_inplace
    for patch in (first, second, first):
        patch.undo()
    assert xgrammar.apply_token_bitmask_inplace is original
    assert xgrammar.matcher.apply_token_bitmask_inplace is original
