"""`apply_token_bitmask`, and sampling, for the libraries whose arrays cannot change."""

import importlib
import math

import numpy as np
import pytest
import torch
from support import DEVICES, masked, needs, random_bitmask

import maskops
from maskops.testing.filters import assert_row_matches, random_settings, shaped_logits
from maskops.testing.reference import forbidden_places

LOGITS = np.arange(3 * 100, dtype=np.float32).reshape(3, 100) % 97
WORDS = random_bitmask(3, 100).numpy()


@pytest.fixture(
    params=[
        pytest.param("jax.numpy", marks=needs("jax")),
        pytest.param("mlx.core", marks=needs("mlx")),
    ]
)
def xp(request):
    return importlib.import_module(request.param)


def transforms(xp):
    if xp.__name__ == "mlx.core":
        return xp.compile, xp.vmap
    import jax

    return jax.jit, jax.vmap


def expected(words=WORDS, **options):
    return np.where(forbidden_places(LOGITS.shape, words.tolist(), **options), -math.inf, LOGITS)


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_and_numpy_arrays_are_copied(device):
    for logits in (LOGITS.copy(), LOGITS.copy(order="F"), torch.tensor(LOGITS, device=device)):
        result = maskops.apply_token_bitmask(logits, WORDS, indices=[2])
        assert type(result) is type(logits)
        assert result.tolist() == expected(indices=[2]).tolist()
        assert logits.tolist() == LOGITS.tolist()


def test_the_copy_has_gradients_and_may_come_from_expanded_logits():
    row = torch.ones(100, requires_grad=True)
    result = maskops.apply_token_bitmask(row.expand(3, 100), WORDS)
    assert torch.equal(result, masked(row.expand(3, 100), torch.from_numpy(WORDS)))
    result.exp().sum().backward()
    torch.testing.assert_close(row.grad, result.exp().sum(0))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"vocab_size": 77},
        {"vocab_offset": 45},
        {"vocab_offset": 64, "vocab_size": 70},
        {"indices": [2, 0]},
        {"indices": []},
        {"bitmask_indices": [1, -1, 1]},
        {"indices": [1], "bitmask_indices": [2]},
    ],
    ids=str,
)
def test_masking_matches_the_reference(xp, dtype, options):
    logits = xp.array(LOGITS).astype(getattr(xp, dtype))
    for bitmask in (xp.array(WORDS), WORDS, WORDS.view(np.uint32), torch.from_numpy(WORDS)):
        result = maskops.apply_token_bitmask(logits, bitmask, **options)
        assert (type(result), result.dtype) == (type(logits), logits.dtype)
        assert result.tolist() == expected(**options).tolist()
    assert logits.tolist() == LOGITS.tolist()


def test_a_narrow_bitmask_forbids_the_rest(xp):
    result = maskops.apply_token_bitmask(xp.array(LOGITS), xp.array(WORDS[:, :2]))
    assert result.tolist() == expected(WORDS[:, :2]).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"indices": [2, -1, 7]},
        {"bitmask_indices": [3, -1, -2]},
        {"indices": [1, 1, 0], "bitmask_indices": [0, 2, -1]},
    ],
    ids=str,
)
def test_traced_indices_fail_closed(xp, options):
    def mask(logits, bitmask, *indices):
        return maskops.apply_token_bitmask(
            logits, bitmask, **dict(zip(options, indices, strict=True))
        )

    arrays = map(xp.array, (LOGITS, WORDS, *options.values()))
    assert transforms(xp)[0](mask)(*arrays).tolist() == expected(**options).tolist()


def test_inside_jit_and_vmap(xp):
    jit, vmap = transforms(xp)
    for transform in (jit, vmap, lambda function: jit(vmap(function))):
        arrays = xp.array(LOGITS), xp.array(WORDS)
        result = transform(lambda x, m: maskops.apply_token_bitmask(x, m))(*arrays)
        assert result.tolist() == expected().tolist()
        ids = transform(lambda x, m: maskops.masked_argmax(x, m))(*arrays)
        assert ids.tolist() == expected().argmax(1).tolist()


def test_the_in_place_call_names_the_other(xp):
    with pytest.raises(TypeError, match=r"maskops\.apply_token_bitmask returns"):
        maskops.apply_token_bitmask_inplace(xp.array(LOGITS), WORDS)


def test_bad_input_is_named(xp):
    with pytest.raises(ValueError, match="3 rows and bitmask has 2"):
        maskops.apply_token_bitmask(xp.array(LOGITS), xp.array(WORDS[:2]))
    with pytest.raises(TypeError, match="bitmask has dtype float32"):
        maskops.apply_token_bitmask(xp.array(LOGITS), xp.array(LOGITS))
    with pytest.raises(ValueError, match="top_p is 2"):
        maskops.masked_sample(xp.array(LOGITS), top_p=2)


@pytest.mark.parametrize("after", ["mask", "temperature", "filters"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sampling_matches_the_reference(xp, dtype, after):
    rng, rows, width = np.random.default_rng(3), 12, 700
    shapes = ["normal", "ranked", "equal", "few values"] * 3
    values = np.stack([shaped_logits(rng, shape, width, dtype) for shape in shapes])
    allowed, settings = rng.random((rows, width)) < 0.6, random_settings(rng, rows)
    if dtype == "bfloat16":  # Small enough that most groups of tokens are left out.
        settings["top_k"] = np.arange(rows) % 2 + 1
    allowed[0], values[1] = False, math.nan
    logits = xp.array(values.astype(np.float32)).astype(getattr(xp, dtype))
    bitmask = xp.array(maskops.pack_token_bitmask(allowed))
    result = maskops.masked_sample(logits, bitmask, logprobs=4, logprobs_after=after, **settings)
    assert type(result.ids) is type(logits)
    for row in range(rows):
        got = maskops.Sampled(*(np.asarray(array)[row] for array in result))
        own = {name: column[row].item() for name, column in settings.items()}
        assert_row_matches(got, values[row], allowed[row], own, after)


def test_draws_fit_and_follow_traced_seeds_and_steps(xp):
    logits = xp.log(xp.array([[0.5, 0.3, 0.15, 0.05]] * 4000))
    draw = transforms(xp)[0](
        lambda logits, seed, step: maskops.masked_sample(logits, top_p=0.9, seed=seed, step=step)
    )
    seeds = xp.arange(4000)
    first, again, later = (np.asarray(draw(logits, seeds, xp.array(step))) for step in (0, 0, 1))
    assert first.tolist() == again.tolist() != later.tolist()
    on_host = maskops.masked_sample(logits, top_p=0.9, seed=np.arange(4000), step=1)
    assert on_host.tolist() == later.tolist()
    shares = np.bincount(first, minlength=4) / 4000
    np.testing.assert_allclose(shares, np.array([0.5, 0.3, 0.15, 0]) / 0.95, atol=0.03)
    assert shares[3] == 0


def test_unseeded_draws_differ(xp):
    def draw(logits):
        return maskops.masked_sample(logits)

    logits = xp.zeros((4, 999))
    assert draw(logits).tolist() != draw(logits).tolist()
    if xp.__name__ == "jax.numpy":
        with pytest.raises(ValueError, match="would repeat one draw"):
            transforms(xp)[0](draw)(logits)
