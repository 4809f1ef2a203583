"""Times the calls that `maskops bench` leaves out, on one CPU thread, each beside a yardstick.

OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 python benchmarks/other_calls.py
"""

from functools import partial

import jax
import mlx.core as mx
import numpy as np
import torch
from xgrammar.kernels.apply_token_bitmask_mlx import apply_token_bitmask_mlx

import maskops
from maskops.bench.timing import call_time
from maskops.bench.workloads import RECORDED_MASKS, Recording

VOCAB = 128_000
RNG = np.random.default_rng(0)


@jax.jit
def unpack_and_where(logits, bitmask):
    bits = bitmask[:, :, None] >> jax.numpy.arange(32) & 1
    return jax.numpy.where(bits.reshape(logits.shape) == 1, logits, -jax.numpy.inf)


def helpers(words):
    allowed = maskops.unpack_token_bitmask(words, VOCAB)
    tensor, flags = torch.from_numpy(words), torch.from_numpy(allowed)
    ids = np.sort(RNG.choice(VOCAB, 32_000, replace=False))
    unpack = partial(np.unpackbits, words.view(np.uint8), axis=1, bitorder="little")
    pack = partial(np.packbits, axis=1, bitorder="little")
    yield (
        "`unpack_token_bitmask`",
        partial(maskops.unpack_token_bitmask, tensor, VOCAB),
        "`np.unpackbits`",
        unpack,
    )
    yield (
        "`pack_token_bitmask`",
        partial(maskops.pack_token_bitmask, flags),
        "`np.packbits`",
        partial(pack, allowed),
    )
    yield (
        "`gather_token_bitmask`, 32,000 ids",
        partial(maskops.gather_token_bitmask, tensor, ids),
        "unpack, take and pack",
        lambda: pack(unpack().take(ids, axis=1)),
    )
    count = partial(maskops.count_allowed_tokens, tensor, VOCAB)
    yield (
        "`count_allowed_tokens`",
        count,
        "unpack and count",
        lambda: np.count_nonzero(unpack(), axis=1),
    )


def layouts(logits, words):
    for backend in ("cpu-numba", "cpu-numpy"):
        mask = partial(maskops.apply_token_bitmask_inplace, backend=backend)
        by_row, by_column = (partial(mask, logits.copy(order), words) for order in "CF")
        yield f"`{backend}`, column-major", by_column, "row-major", by_row
    short = RNG.standard_normal((2000, 1000), np.float32)
    plain = partial(mask, short, maskops.pack_token_bitmask(short > 0))
    indexed = partial(plain, bitmask_indices=RNG.permutation(len(short)))
    yield "`cpu-numpy`, 2,000 x 1,000, `bitmask_indices`", indexed, "without", plain


def immutable(logits, words):
    for dtype in ("float32", "bfloat16"):
        arrays = jax.numpy.array(logits, dtype), jax.numpy.array(words)
        ours, theirs = (
            lambda mask=mask, arrays=arrays: mask(*arrays).block_until_ready()
            for mask in (maskops.apply_token_bitmask, unpack_and_where)
        )
        yield f"JAX, {dtype}", ours, "jitted unpack and `where`", theirs
        values, bitmask = mx.array(logits).astype(getattr(mx, dtype)), mx.array(words)
        yield (
            f"MLX, {dtype}",
            lambda x=values, m=bitmask: mx.eval(maskops.apply_token_bitmask(x, m)),
            "xgrammar's MLX kernel",
            lambda x=values, m=bitmask: mx.eval(apply_token_bitmask_mlx(m, x, VOCAB)),
        )


def main():
    print("| Call | Batch | µs | Yardstick | µs |\n|---|--:|--:|---|--:|")
    for batch in (1, 64):
        logits = RNG.standard_normal((batch, VOCAB), np.float32)
        words = Recording.load(RECORDED_MASKS).batch(batch)[:, : VOCAB // 32].copy()
        cases = [*helpers(words), *(layouts(logits, words) if batch > 1 else ())]
        for name, ours, yardstick, theirs in [*cases, *immutable(logits, words)]:
            turns = [[call_time(call, 0.1) for call in (ours, theirs)] for _ in range(4)]
            own, other = np.median(turns[1:], axis=0)
            print(f"| {name} | {batch} | {own:.0f} | {yardstick} | {other:.0f} |")


if __name__ == "__main__":
    main()
