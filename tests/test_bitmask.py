import numpy as np
import pytest
import torch
from support import needs

import maskops
from maskops.arrays import library_named, library_of
from maskops.layout import Device


@pytest.mark.parametrize(
    ("library", "device"),
    [
        ("numpy", "cpu"),
        ("torch", "cpu"),
        pytest.param("torch", "cuda", marks=needs("gpu")),
        pytest.param("cupy", "cuda", marks=needs("gpu", "cupy")),
    ],
)
@pytest.mark.parametrize("shape", [(1,), (64,), (3, 77), (0, 40)])
def test_pack_and_unpack(library, device, shape):
    library, device = library_named(library), Device(device)
    allowed = np.random.default_rng(0).random(shape) < 0.5
    bitmask = maskops.pack_token_bitmask(library.adopt(allowed, device))
    expected = np.zeros((*shape[:-1], -(-shape[-1] // 32)), np.uint32)
    for token in range(shape[-1]):
        expected[..., token // 32] |= allowed[..., token].astype(np.uint32) << np.uint32(token % 32)
    unpacked = maskops.unpack_token_bitmask(bitmask, shape[-1])
    for result in (bitmask, unpacked):
        assert library_of(result).layout(result)[:2] == (library, device)
    np.testing.assert_array_equal(library.to_numpy(bitmask), expected.view(np.int32), strict=True)
    np.testing.assert_array_equal(library.to_numpy(unpacked), allowed, strict=True)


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
        (lambda: maskops.unpack_token_bitmask(np.ones(1, np.int32), 33), ValueError),
    ],
)
def test_bad_input(call, error):
    with pytest.raises(error, match=r"expected|lives on the host"):
        call()
