"""Constrains mlx-lm to a regular expression, through a logits processor.

Needs mlx-lm and llguidance, and downloads a 270 MB model.
"""

import llguidance
import llguidance.hf
import llguidance.numpy
import mlx_lm
from transformers import AutoTokenizer

import maskops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATE = "(19|20)[0-9]{2}-(0[1-9]|1[0-2])"


def regex_processor(regex: str, tokenizer, vocab_size: int):
    grammar = llguidance.LLMatcher.grammar_from_regex(regex)
    matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(tokenizer, vocab_size), grammar)
    bitmask = maskops.allocate_token_bitmask(1, vocab_size, library="numpy")
    has_started = False

    def process(tokens, logits):
        nonlocal has_started
        if has_started:  # At the first call, the last token is the prompt's.
            matcher.consume_token(tokens[-1].item())
        has_started = True
        llguidance.numpy.fill_next_token_bitmask(matcher, bitmask)
        return maskops.apply_token_bitmask(logits, bitmask)

    return process


def generate(prompt: str) -> str:
    model, tokenizer = mlx_lm.load(MODEL)
    processor = regex_processor(DATE, AutoTokenizer.from_pretrained(MODEL), model.args.vocab_size)
    return mlx_lm.generate(model, tokenizer, prompt, max_tokens=12, logits_processors=[processor])


if __name__ == "__main__":
    print(generate("Moon landing: "))
