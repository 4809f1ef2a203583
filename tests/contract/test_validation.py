import array
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICES, masked, needs, random_bitmask

import maskops
from maskops import apply_token_bitmask_inplace as apply

CALLS = [apply, maskops.masked_argmax, maskops.masked_sample, maskops.explain]

BAD_INPUT = [
    ({"logits": torch.zeros(2, 64, dtype=torch.int32)}, TypeError, "logits has dtype int32"),
    ({"logits": np.zeros((2, 64), ">f4")}, TypeError, "logits has dtype >f4"),
    ({"logits": [[0.0] * 64] * 2}, TypeError, "logits has type list"),
    ({"logits": torch.zeros(2, 64).to_sparse()}, TypeError, "sparse"),
    ({"logits": torch.zeros(())}, ValueError, r"logits has shape \(\)"),
    ({"logits": torch.zeros(2, 1, 64)}, ValueError, r"logits has shape \(2, 1, 64\)"),
    ({"bitmask": torch.zeros(2, 64, dtype=torch.bool)}, TypeError, "pack_token_bitmask"),
    ({"bitmask": torch.zeros(2, 2, dtype=torch.int64)}, TypeError, "bitmask has dtype int64"),
    ({"bitmask": np.zeros((2, 2), np.float32)}, TypeError, "bitmask has dtype float32"),
    ({"bitmask": {}}, TypeError, "bitmask has type dict"),
    ({"logits": array.array("f")}, TypeError, "logits has type array.array"),
    ({"bitmask": np.zeros((2, 1, 2), np.int32)}, ValueError, "bitmask has shape"),
    ({"bitmask": np.zeros((1, 2), np.int32)}, ValueError, "2 rows and bitmask has 1"),
    ({"bitmask": np.zeros(2, np.int32)}, ValueError, "2 rows and bitmask has 1"),
    ({"bitmask": torch.zeros(2, 2, dtype=torch.int32, device="meta")}, ValueError, "is on meta"),
    ({"indices": [True, False]}, TypeError, "indices holds True"),
    ({"indices": [0, 1.0]}, TypeError, "indices holds 1.0"),
    ({"indices": torch.tensor([True, False])}, TypeError, "indices has dtype bool"),
    ({"indices": 1}, TypeError, "indices has type int"),
    ({"indices": np.zeros((1, 1), np.int64)}, ValueError, "indices has shape"),
    ({"indices": [0, 5]}, IndexError, "indices holds 5"),
    ({"indices": [2**70]}, IndexError, "indices holds"),
    ({"indices": torch.tensor([0, -1])}, IndexError, "indices holds -1"),
    ({"indices": [1], "bitmask": np.zeros((1, 2), np.int32)}, IndexError, "bitmask has 1 rows"),
    ({"bitmask_indices": [0, -2]}, IndexError, "bitmask_indices holds -2"),
    ({"bitmask_indices": [0]}, ValueError, "1 entries; expected 2"),
    ({"indices": [0], "bitmask_indices": [0, 1]}, ValueError, "2 entries; expected 1"),
    ({"indices": [1, 1], "bitmask_indices": [0, 1]}, ValueError, "row 1 both mask 0 and mask 1"),
    ({"vocab_size": 0}, ValueError, "vocab_size is 0"),
    ({"vocab_size": 65}, ValueError, "vocab_size is 65"),
    ({"vocab_size": 64.0}, TypeError, "vocab_size is 64.0"),
    ({"vocab_offset": -1}, ValueError, "vocab_offset is -1"),
    ({"vocab_offset": False}, TypeError, "vocab_offset is False"),
    ({"masked_count": -1}, ValueError, "masked_count is -1"),
    ({"backend": "fastest"}, ValueError, "cpu-numpy"),
    ({"backend": ["triton"]}, TypeError, "backend is"),
]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("changes", "error", "message"), BAD_INPUT)
def test_bad_input_is_refused_even_after_a_good_call(call, changes, error, message):
    good = {"logits": torch.zeros(2, 64), "bitmask": torch.zeros(2, 2, dtype=torch.int32)}
    call(torch.zeros(2, 64), good["bitmask"])
    call(torch.zeros(2, 64), good["bitmask"])
    call(torch.zeros(2, 64), good["bitmask"], vocab_size=64)
    with pytest.raises(error, match=message):
        call(**good | changes)
    assert not good["logits"].any()


def test_logits_that_cannot_be_written_are_refused_but_can_be_read():
    frozen = np.arange(64.0)
    bitmask = np.array([-1, 1], np.int32)
    apply(frozen.copy(), bitmask)
    frozen.flags.writeable = False
    negated = torch.complex(torch.zeros(64), torch.ones(64)).conj().imag
    for logits in (frozen, negated):
        with pytest.raises(ValueError, match="read-only"):
            apply(logits, bitmask)
    assert maskops.masked_argmax(frozen, bitmask) == 32


def test_a_negated_view_is_chosen_from_by_its_values():
    negated = torch.complex(torch.zeros(64), torch.arange(64.0)).conj().imag
    assert maskops.masked_argmax(negated, np.array([-2, 1], np.int32)) == 1


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.integers(1, 6), st.integers(1, 6), st.integers(-30, 30), st.integers(-30, 30))
def test_logits_are_refused_exactly_when_they_overlap(rows, width, row_stride, column_stride):
    buffer = np.zeros(1000, np.uint8)
    logits = np.ndarray((rows, width), np.float32, buffer, 500, (row_stride, column_stride))
    starts = [r * row_stride + c * column_stride for r in range(rows) for c in range(width)]
    if len({start + byte for start in starts for byte in range(4)}) < 4 * len(starts):
        with pytest.raises(ValueError, match="overlaps itself"):
            apply(logits, np.zeros((rows, 1), np.int32))
        assert not buffer.any()
    else:
        apply(logits, np.zeros((rows, 1), np.int32))
        assert (logits == -math.inf).all()


@pytest.mark.parametrize("backend", ["cpu-numpy", pytest.param("cpu-numba", marks=needs("numba"))])
def test_logits_off_their_natural_alignment(backend):
    logits = np.ndarray((3, 5000), np.float32, np.zeros(60_010, np.uint8), 1, (20_001, 4))
    bitmask = random_bitmask(3, 5000)
    apply(logits, bitmask, backend=backend)
    np.testing.assert_array_equal(logits, masked(torch.zeros(3, 5000), bitmask))


def test_subclasses_and_numpy_integers_are_accepted():
    logits = torch.nn.Parameter(torch.zeros(2, 40), requires_grad=False)
    apply(logits, np.zeros((2, 2), np.uint32), vocab_size=np.int64(3), indices=[np.int32(1)])
    assert logits.isinf().nonzero().tolist() == [[1, 0], [1, 1], [1, 2]]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"temperature": -0.1}, ValueError),
        ({"temperature": math.nan}, ValueError),
        ({"temperature": [1, -1]}, ValueError),
        ({"temperature": torch.tensor([1, math.nan]).bfloat16()}, ValueError),
        ({"temperature": [1.0]}, ValueError),
        ({"temperature": "hot"}, TypeError),
        ({"temperature": None}, TypeError),
        ({"seed": 1.5}, TypeError),
        ({"seed": torch.ones(1)}, TypeError),
        ({"seed": np.array([1, 2, 3])}, ValueError),
        ({"top_k": -2}, ValueError),
        ({"top_k": np.array([5, -2])}, ValueError),
        ({"top_k": 5.0}, TypeError),
        ({"top_k": True}, TypeError),
        ({"top_k": [1, 2.0]}, TypeError),
        ({"top_k": torch.ones(2)}, TypeError),
        ({"top_p": 1.01}, ValueError),
        ({"top_p": [0.5, math.nan]}, ValueError),
        ({"top_p": np.array([0.5, math.nan])}, ValueError),
        ({"min_p": -0.1}, ValueError),
        ({"step": 1.0}, TypeError),
        ({"step": None}, TypeError),
        ({"top_p_after": ("top_a",)}, ValueError),
        ({"top_p_after": "top_k"}, ValueError),
        ({"logprobs": -1}, ValueError),
        ({"logprobs": True}, TypeError),
        ({"logprobs_after": "raw"}, ValueError),
    ],
)
def test_bad_sampling_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        maskops.masked_sample(torch.zeros(2, 64), random_bitmask(2, 64), **options)


@needs("gpu")
@pytest.mark.parametrize("argument", ["bitmask", "indices"])
def test_gpu_arguments_are_refused_for_host_logits(argument):
    arguments = {"bitmask": random_bitmask(1, 64), "indices": torch.tensor([0])}
    arguments[argument] = arguments[argument].cuda()
    with pytest.raises(ValueError, match=f"{argument} is on .* and logits on cpu"):
        apply(torch.zeros(1, 64), **arguments)


def test_only_choosing_may_leave_out_the_bitmask():
    with pytest.raises(TypeError, match="bitmask has type NoneType"):
        apply(torch.zeros(2, 64), None)
    with pytest.raises(ValueError, match="without a bitmask"):
        maskops.masked_sample(torch.zeros(2, 64), indices=[0])
    with pytest.raises(TypeError, match="top_k"):
        maskops.masked_argmax(torch.zeros(2, 64), top_k=1)


@pytest.mark.parametrize("device", DEVICES)
def test_a_bitmask_may_lie_between_the_logits_rows_but_not_in_them(device):
    buffer = torch.zeros(2, 66, device=device)
    logits, words = buffer[:, :64], buffer.view(torch.int32)
    for _ in range(3):
        apply(logits, words[:, 64:])
    assert logits.isinf().all()
    buffer.zero_()
    with pytest.raises(ValueError, match="shares memory"):
        apply(logits, words[:, 63:65])
    assert not buffer.any()


@pytest.mark.usefixtures("clean_registry")
def test_a_bitmask_from_a_far_smaller_tokenizer_is_pointed_out_once():
    bitmask = maskops.allocate_token_bitmask(1, 32_000)
    with pytest.warns(RuntimeWarning, match="covers 32000 tokens.*128256") as caught:  # noqa: PT031
        apply(torch.zeros(1, 32_064), bitmask)
        apply(torch.zeros(1, 128_256), bitmask, vocab_size=32_000)
        assert not caught
        for _ in range(2):
            apply(torch.zeros(1, 128_256), bitmask)
    assert len(caught) == 1
