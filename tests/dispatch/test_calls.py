"""The warm path."""

import numpy as np
import pytest
import torch
from support import DEVICES, masked, random_bitmask

import maskops
from maskops.dispatch import calls

FORMS = {
    "no index": lambda rows, device: {},
    "list": lambda rows, device: {"indices": rows},
    "tuple and range": lambda rows, device: {"indices": tuple(rows), "bitmask_indices": range(2)},
    "tensor": lambda rows, device: {"indices": torch.tensor(rows, device=device)},
    "NumPy": lambda rows, device: {"indices": np.array(rows), "vocab_size": 64},
    "mask of each row": lambda rows, device: {
        "bitmask_indices": torch.tensor([*rows, -1, 0], dtype=torch.int32, device=device)
    },
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bitmask_form", [lambda words: words, torch.Tensor.numpy, None])
@pytest.mark.parametrize("form", FORMS)
def test_a_repeated_call_hits_the_cache_and_reads_its_own_indices(
    form, bitmask_form, device, monkeypatch
):
    words = random_bitmask(4, 64)
    bitmask = bitmask_form(words) if bitmask_form else words.to(device)
    for number, rows in enumerate(([0, 1], [0, 2], [3, 1], [2, 3])):
        if number == 2:  # The first call may only have learnt the arrays' types.
            monkeypatch.setattr(calls, "resolve", None)
        options, logits = FORMS[form](rows, device), torch.randn(4, 64, device=device)
        expected = logits.clone()
        targets = options.get("indices", range(4))
        for row, mask_row in zip(targets, options.get("bitmask_indices", targets), strict=True):
            if mask_row != -1:
                expected[row] = masked(expected[row], words[int(mask_row)])
        settings = {"temperature": 0.5 + number, "top_k": torch.ones(4, device=device).int()}
        assert torch.equal(
            maskops.masked_sample(logits, bitmask, **settings, **options), expected.argmax(1)
        )
        maskops.apply_token_bitmask_inplace(logits, bitmask, **options)
        assert torch.equal(logits, expected)


@pytest.mark.parametrize(
    ("rows", "error"), [([0, 4], IndexError), ([0, True], TypeError), ([0, 1.0], TypeError)]
)
def test_a_warm_call_still_checks_its_list(rows, error):
    logits, bitmask = torch.zeros(4, 64), random_bitmask(4, 64)
    for _ in range(2):
        maskops.apply_token_bitmask_inplace(logits.clone(), bitmask, indices=[0, 1])
    with pytest.raises(error, match="indices holds"):
        maskops.apply_token_bitmask_inplace(logits, bitmask, indices=rows)
    assert not logits.any()
