"""Makes a small language model write JSON that fits a schema, with either grammar engine.

Needs torch, transformers, xgrammar and llguidance.
"""

import json
from collections.abc import Callable

import llguidance
import llguidance.hf
import llguidance.torch
import torch
import xgrammar
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Describe the capital of Japan in JSON."
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "continent": {"enum": ["Africa", "America", "Asia", "Europe", "Oceania"]},
        "coastal": {"type": "boolean"},
    },
    "required": ["city", "continent", "coastal"],
    "additionalProperties": False,
}


def from_xgrammar(tokenizer, vocab_size: int) -> tuple[Callable, Callable]:
    """A function that fills the bitmask, and one that takes the chosen token."""
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocab_size)
    grammar = xgrammar.GrammarCompiler(info).compile_json_schema(SCHEMA, any_whitespace=False)
    matcher = xgrammar.GrammarMatcher(grammar)
    return matcher.fill_next_token_bitmask, matcher.accept_token


def from_llguidance(tokenizer, vocab_size: int) -> tuple[Callable, Callable]:
    grammar = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
    matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(tokenizer, vocab_size), grammar)
    return lambda mask: llguidance.torch.fill_next_token_bitmask(
        matcher, mask
    ), matcher.consume_token


def mask_then_argmax(logits: torch.Tensor, bitmask: torch.Tensor) -> torch.Tensor:
    maskops.apply_token_bitmask_inplace(logits, bitmask)  # The bitmask may stay on the host.
    return logits.argmax(-1)


def sample(logits: torch.Tensor, bitmask: torch.Tensor) -> torch.Tensor:
    return maskops.masked_sample(logits, bitmask, temperature=0.8)


@torch.inference_mode()
def generate(model, tokenizer, engine: Callable, choose: Callable) -> list[int]:
    fill, accept = engine(tokenizer, model.config.vocab_size)
    bitmask = maskops.allocate_token_bitmask(1, model.config.vocab_size)
    chat = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    tokens = []
    while True:
        output = model(inputs)  # No KV cache, to keep the example short.
        fill(bitmask)
        token = choose(output.logits[:, -1, :], bitmask)
        if token.item() == tokenizer.eos_token_id:
            return tokens
        accept(token.item())
        tokens.append(token.item())
        inputs = torch.cat([inputs, token[:, None]], dim=1)


def load():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), AutoTokenizer.from_pretrained(
        MODEL
    )


if __name__ == "__main__":
    model, tokenizer = load()
    for engine in (from_xgrammar, from_llguidance):
        for choose in (mask_then_argmax, maskops.masked_argmax, sample):
            text = tokenizer.decode(generate(model, tokenizer, engine, choose))
            print(f"{engine.__name__}, {choose.__name__}: {json.loads(text)}")
