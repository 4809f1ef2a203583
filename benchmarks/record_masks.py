"""Records the bitmask that xgrammar produces before each token of some JSON and regex outputs.

python benchmarks/record_masks.py masks.npz                   # mistral-common's Tekken
python benchmarks/record_masks.py masks.npz --tokenizer openai-community/gpt2
"""

import argparse
import json
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import numpy as np
import xgrammar

OUTPUTS = Path(__file__).with_name("outputs.json")

Encode = Callable[[str], list[int]]


def tekken() -> tuple[xgrammar.TokenizerInfo, Encode]:
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tokenizer = Tekkenizer.from_file(str(files("mistral_common") / "data" / "tekken_240911.json"))
    ordinary = range(tokenizer.num_special_tokens, tokenizer.n_words)
    pieces = [b""] * ordinary.start + [tokenizer.id_to_byte_piece(token) for token in ordinary]
    info = xgrammar.TokenizerInfo(pieces, stop_token_ids=[tokenizer.eos_id])
    return info, lambda text: tokenizer.encode(text, bos=False, eos=False)


def pretrained(name: str) -> tuple[xgrammar.TokenizerInfo, Encode]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    return info, lambda text: tokenizer.encode(text, add_special_tokens=False)


def record(info: xgrammar.TokenizerInfo, encode: Encode) -> np.ndarray:
    compiler = xgrammar.GrammarCompiler(info)
    bitmask = xgrammar.allocate_token_bitmask(1, info.vocab_size)
    rows = []
    for output in json.loads(OUTPUTS.read_bytes()):
        if "regex" in output:
            grammar, text = compiler.compile_regex(output["regex"]), output["text"]
        else:
            grammar = compiler.compile_json_schema(json.dumps(output["schema"]))
            text = json.dumps(output["value"], ensure_ascii=False, indent=output.get("indent"))
        matcher = xgrammar.GrammarMatcher(grammar)
        for token in encode(text):
            matcher.fill_next_token_bitmask(bitmask)
            rows.append(bitmask[0].numpy().copy())
            if not matcher.accept_token(token):
                raise ValueError(f"the grammar refuses token {token} of {text!r}")
    return np.stack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokenizer", help="a transformers tokenizer's name or folder")
    arguments = parser.parse_args()
    info, encode = pretrained(arguments.tokenizer) if arguments.tokenizer else tekken()
    masks, steps = np.unique(record(info, encode), axis=0, return_inverse=True)
    np.savez_compressed(
        arguments.output, masks=masks, steps=steps.ravel(), vocab_size=info.vocab_size
    )
    print(f"{steps.size} steps, {len(masks)} distinct masks, vocabulary {info.vocab_size}")


if __name__ == "__main__":
    main()
