import numpy as np
import pytest
import torch
from support import needs
from torch.fx.experimental.proxy_tensor import make_fx

import maskops
from maskops.arrays.library import Device
from maskops.arrays.lookup import adopted, layout_of, library_named


@pytest.fixture(
    params=[
        ("numpy", "cpu"),
        ("torch", "cpu"),
        pytest.param(("torch", "cuda"), marks=needs("gpu")),
        pytest.param(("cupy", "cuda"), marks=needs("gpu", "cupy")),
        pytest.param(("jax", "jax"), marks=needs("jax")),
        pytest.param(("mlx", "mlx"), marks=needs("mlx")),
    ],
    ids="-".join,
)
def home(request):
    return library_named(request.param[0]), Device(request.param[1])


def assert_holds(result, expected, home):
    assert layout_of(result)[:2] == home
    np.testing.assert_array_equal(home[0].to_numpy(result), expected, strict=True)


def words_of(allowed):
    words = np.zeros((*allowed.shape[:-1], -(-allowed.shape[-1] // 32)), np.uint32)
    for token in range(allowed.shape[-1]):
        words[..., token // 32] |= allowed[..., token].astype(np.uint32) << np.uint32(token % 32)
    return words.view(np.int32)


@pytest.mark.parametrize("shape", [(1,), (64,), (3, 77), (0, 40)])
def test_pack_and_unpack(home, shape):
    allowed = np.random.default_rng(0).random(shape) < 0.5
    for given in (allowed, allowed * np.uint8(200)):
        bitmask = maskops.pack_token_bitmask(adopted(given, *home))
        assert_holds(bitmask, words_of(allowed), home)
    assert_holds(maskops.unpack_token_bitmask(bitmask, shape[-1]), allowed, home)


@pytest.mark.parametrize("shape", [(96,), (3, 96)])
@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_count_and_gather(home, shape, dtype):
    rng = np.random.default_rng(1)
    allowed = rng.random(shape) < 0.7
    bitmask = adopted(words_of(allowed).view(dtype), *home)
    for size in (1, 31, 64, 77, 96):
        counts = allowed[..., :size].sum(-1).astype(home[0].id_dtype)
        assert_holds(maskops.count_allowed_tokens(bitmask, size), counts, home)
    ids = np.r_[rng.integers(0, 96, 40), -1, 96, -96, 2**31 - 1, 95]
    expected = words_of(allowed[..., ids.clip(0, 95)] & (ids >= 0) & (ids < 96))
    for given in (ids, ids.tolist(), adopted(ids.astype(np.int32), *home)):
        assert_holds(maskops.gather_token_bitmask(bitmask, given), expected, home)
    for outside in ([2**70, 2**32 + 1], np.array([2**32, 2**32 + 1])):
        assert_holds(maskops.gather_token_bitmask(bitmask, outside), 0 * expected[..., :1], home)
    assert_holds(maskops.gather_token_bitmask(bitmask, []), expected[..., :0], home)


def test_a_trace_holds_the_packing_and_not_its_first_result():
    traced = make_fx(lambda allowed: maskops.pack_token_bitmask(allowed))(torch.zeros(1, 40).bool())
    assert traced(torch.ones(1, 40).bool()).tolist() == [[-1, 255]]


def test_unpack_honours_strides():
    words = np.array([[1, 2], [4, 2**31]], np.uint32).T
    assert np.argwhere(maskops.unpack_token_bitmask(words, 64)).tolist() == [
        [0, 0],
        [0, 34],
        [1, 1],
        [1, 63],
    ]


def test_allocate():
    bitmask = maskops.allocate_token_bitmask(3, 65)
    assert (bitmask.dtype, bitmask.tolist(), bitmask.is_cpu) == (torch.int32, [[-1] * 3] * 3, True)
    assert not bitmask.is_pinned()
    for pin_memory in (False, True):
        array = maskops.allocate_token_bitmask(1, 32, library="numpy", pin_memory=pin_memory)
        assert (type(array), array.tolist()) == (np.ndarray, [[-1]])
    pinned = maskops.allocate_token_bitmask(1, 32, pin_memory=True)
    assert pinned.is_pinned() == torch.cuda.is_available()
    assert maskops.allocate_token_bitmask(1, 32, device="meta").is_meta


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: maskops.allocate_token_bitmask(-1, 5), ValueError),
        (lambda: maskops.allocate_token_bitmask(1, 5, library="jax"), ValueError),
        (lambda: maskops.allocate_token_bitmask(1, 5, library="numpy", device="cuda"), ValueError),
        (lambda: maskops.pack_token_bitmask(np.ones(5)), TypeError),
        (lambda: maskops.count_allowed_tokens(np.ones(1, np.int32), 33), ValueError),
        (lambda: maskops.gather_token_bitmask(np.ones(1, np.int32), [0.5]), TypeError),
        (lambda: maskops.unpack_token_bitmask(np.ones(1, np.int32), 33), ValueError),
    ],
)
def test_bad_input(call, error):
    with pytest.raises(error, match=r"expected|lives on the host"):
        call()
