"""Decodes a batch with a KV cache. Some rows must fit a JSON schema, and each has its own settings.

Needs torch, transformers and xgrammar, and downloads a 270 MB model.
"""

from dataclasses import dataclass

import torch
import xgrammar
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import maskops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CITY = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "continent": {"enum": ["Africa", "America", "Asia", "Europe", "Oceania"]},
        "coastal": {"type": "boolean"},
    },
    "required": ["city", "continent", "coastal"],
    "additionalProperties": False,
}


@dataclass
class Request:
    prompt: str
    schema: dict | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0


REQUESTS = [
    Request("Describe the capital of Japan in JSON.", CITY, temperature=0.0),
    Request("Write one short line about the sea.", temperature=0.8, top_p=0.9, seed=1),
    Request("Describe a city in Brazil in JSON.", CITY, temperature=0.7, top_k=50, seed=2),
    Request("Name a colour.", min_p=0.1, seed=3),
]


@torch.inference_mode()
def generate(model, tokenizer, requests: list[Request], max_tokens: int = 60) -> list[str]:
    vocab_size, device = model.config.vocab_size, model.device
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocab_size)
    compiler = xgrammar.GrammarCompiler(info)
    matchers = {
        row: xgrammar.GrammarMatcher(compiler.compile_json_schema(r.schema, any_whitespace=False))
        for row, r in enumerate(requests)
        if r.schema
    }
    bitmask = maskops.allocate_token_bitmask(len(requests), vocab_size)  # It stays on the host.
    settings = {
        name: torch.tensor([getattr(request, name) for request in requests], device=device)
        for name in ("temperature", "top_k", "top_p", "min_p", "seed")
    }

    chats = [[{"role": "user", "content": request.prompt}] for request in requests]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(device)
    inputs, attended, cache = batch.input_ids, batch.attention_mask, DynamicCache()
    answers, running = [[] for _ in requests], set(range(len(requests)))
    for step in range(max_tokens):
        positions = (attended.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
        output = model(inputs, attended, positions, cache, logits_to_keep=1)
        constrained = sorted(running & matchers.keys())
        for row in constrained:  # On a GPU, this and the upload overlap the model.
            matchers[row].fill_next_token_bitmask(bitmask, row)
        ids = maskops.masked_sample(
            output.logits[:, -1], bitmask, indices=constrained, step=step, **settings
        )
        for row, token in enumerate(ids.tolist()):
            if token in (-1, tokenizer.eos_token_id):  # -1: nothing was allowed.
                running.discard(row)
            elif row in running:
                answers[row].append(token)
                if row in matchers:
                    matchers[row].accept_token(token)
        if not running:
            break
        inputs = ids.clamp(min=0)[:, None]
        attended = torch.nn.functional.pad(attended, (0, 1), value=1)
    return tokenizer.batch_decode(answers)


def load():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return model.to(device), AutoTokenizer.from_pretrained(MODEL)


if __name__ == "__main__":
    for request, answer in zip(REQUESTS, generate(*load(), REQUESTS), strict=True):
        print(f"{request.prompt}\n  {answer}")
