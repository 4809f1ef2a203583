"""Real decoding beside xgrammar. The `hub` tests download a 270 MB model."""

import importlib.util
import json
import string

import pytest
import torch
from support import DEVICES, ROOT, needs

import maskops
from maskops.dispatch import caches

pytestmark = needs("transformers", "xgrammar", "llguidance")


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location(
        "example", ROOT / "docs/examples/generate_json.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def pretrained(example):
    return example.load()


@pytest.mark.hub
@pytest.mark.parametrize("engine", ["from_xgrammar", "from_llguidance"])
def test_the_example_fits_its_schema_and_matches_xgrammars_tokens(example, pretrained, engine):
    import jsonschema
    import xgrammar

    def with_xgrammar(logits, bitmask):
        xgrammar.apply_token_bitmask_inplace(logits, bitmask.to(logits.device))
        return logits.argmax(-1)

    theirs, ours, fused, sampled = (
        example.generate(*pretrained, getattr(example, engine), choose)
        for choose in (
            with_xgrammar,
            example.mask_then_argmax,
            maskops.masked_argmax,
            example.sample,
        )
    )
    assert theirs == ours == fused
    for tokens in (ours, sampled):
        jsonschema.validate(json.loads(pretrained[1].decode(tokens)), example.SCHEMA)


def generate_with_and_without_the_patch(model, info, inputs, schema, **options):
    import xgrammar
    from xgrammar.contrib.hf import LogitsProcessor

    grammar = xgrammar.GrammarCompiler(info).compile_json_schema(schema, any_whitespace=False)

    def generate():
        processors = [LogitsProcessor(grammar)]
        return model.generate(
            inputs, logits_processor=processors, max_new_tokens=99, do_sample=False, **options
        )

    plain = generate()
    assert not caches.plans
    with maskops.patch_xgrammar():
        patched = generate()
    assert caches.plans
    assert torch.equal(plain, patched)
    return patched[:, inputs.shape[1] :]


@pytest.mark.hub
def test_patched_generate_gives_the_same_text(example, pretrained):
    import xgrammar

    model, tokenizer = pretrained
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
    inputs = tokenizer(example.PROMPT, return_tensors="pt").input_ids.to(model.device)
    tokens = generate_with_and_without_the_patch(model, info, inputs, example.SCHEMA)
    assert (
        list(json.loads(tokenizer.decode(tokens[0], skip_special_tokens=True)))
        == example.SCHEMA["required"]
    )


@pytest.mark.parametrize("device", DEVICES)
def test_patched_generate_on_a_batch_with_random_weights(example, device):
    import transformers
    import xgrammar

    pieces = ["", *string.ascii_letters, *'{}":, ']
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(pieces), n_embd=32, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval().to(device)
    info = xgrammar.TokenizerInfo(pieces, stop_token_ids=[0])
    inputs = torch.randint(1, len(pieces), (3, 4), device=device)
    rows = generate_with_and_without_the_patch(
        model, info, inputs, example.SCHEMA, eos_token_id=0, pad_token_id=0
    )
    for row in rows.tolist():
        assert (
            list(json.loads("".join(pieces[token] for token in row))) == example.SCHEMA["required"]
        )


def test_patches_can_be_undone_in_any_order():
    import xgrammar

    original = xgrammar.apply_token_bitmask_inplace
    first, second = maskops.patch_xgrammar(), maskops.patch_xgrammar()
    assert xgrammar.matcher.apply_token_bitmask_inplace is maskops.apply_token_bitmask_inplace
    for patch in (first, second, first):
        patch.undo()
    assert (
        xgrammar.apply_token_bitmask_inplace
        is xgrammar.matcher.apply_token_bitmask_inplace
        is original
    )
