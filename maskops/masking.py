"""The main call."""

from __future__ import annotations

import sys

from maskops.arrays import LIBRARY_BY_TYPE, is_dispatched_tensor
from maskops.layout import Array
from maskops.plans import BACKEND_KEY, TABLE_KEY, environment, resolve
from maskops.rows import IndexArgument
from maskops.state import remember, repeats

_NO_OFFSET = 0


def _is_traced() -> bool:
    return False


# dynamo traces the replacement instead. Asking torch would mean finding it in sys.modules, which
# dynamo walks, and fails on if an import changes it meanwhile.
_is_traced._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def needs_torch_op(logits: Array) -> bool:
    """True under torch.compile, and for tensors that only torch's dispatcher can look into."""
    return _is_traced() or (type(logits) not in LIBRARY_BY_TYPE and is_dispatched_tensor(logits))


def apply_token_bitmask_inplace(
    logits: Array,
    bitmask: Array,
    *,
    vocab_size: int | None = None,
    indices: IndexArgument = None,
    bitmask_indices: IndexArgument = None,
    vocab_offset: int = 0,
    non_blocking: bool = False,
    masked_count: int | None = None,
    backend: str | None = None,
) -> None:
    """Sets each logit that `bitmask` forbids to -inf. Allowed logits keep their exact bits.

    Args:
        logits: A 1-D or 2-D float array (torch, NumPy or CuPy) with any strides.
        bitmask: int32 or uint32 words, on the logits' device or the host. Token `t` is allowed
            where bit `t % 32` of word `t // 32` is 1. Tokens past the last word are masked.
        vocab_size: Tokens from this id onward are left alone.
        indices: The rows of `logits` to mask; by default, all.
        bitmask_indices: For each selected row, the bitmask row that it takes, or -1 for none.
            By default a row takes the bitmask row of the same number.
        vocab_offset: The token id of column 0, for a vocabulary shard.
        non_blocking: Lets the GPU read a pinned bitmask after this call has returned.
        masked_count: About how many tokens a row masks. It changes only the speed.
        backend: A backend's name or "auto"; overrides the MASKOPS_BACKEND variable.

    Raises:
        TypeError, ValueError, IndexError: Bad input; nothing has been written.
        BackendError: The named backend cannot run this call.
    """
    signature: tuple[object, ...] | None = None
    torch = None if _is_traced() else sys.modules.get("torch")
    if (
        torch is not None
        and type(logits) is type(bitmask) is torch.Tensor
        and torch.autograd.forward_ad._current_level < 0
        and indices is None
        and bitmask_indices is None
    ):
        try:
            signature = (
                logits.shape, logits.stride(), logits.dtype, logits.device, logits.requires_grad,
                bitmask.shape, bitmask.stride(), bitmask.dtype, bitmask.device,
                non_blocking, backend, environment.get(BACKEND_KEY), environment.get(TABLE_KEY),
            )  # fmt: skip
            if vocab_size is not None or masked_count is not None or vocab_offset is not _NO_OFFSET:
                numbers = vocab_size, vocab_offset, masked_count
                signature += (*numbers, *map(type, numbers))  # 1.0 and True hash like 1.
            launch, selection, mark_written = repeats[signature]
        except (KeyError, RuntimeError, TypeError):
            pass  # A new call, or a bad one that `resolve` will name.
        else:
            launch(logits, bitmask, selection)
            mark_written((logits,))
            return

    if needs_torch_op(logits):
        from maskops import torch_ops

        torch_ops.mask(
            logits, bitmask, vocab_size, indices, bitmask_indices, vocab_offset, non_blocking,
            masked_count, backend,
        )  # fmt: skip
        return
    plan, selection = resolve(
        "mask", logits, bitmask, vocab_size, indices, bitmask_indices, vocab_offset, non_blocking,
        masked_count, backend,
    )  # fmt: skip
    layout = plan.spec.logits
    if not (selection.entries and plan.spec.columns):
        return
    plan.launch(logits, bitmask, selection)
    if layout.library.mark_written is None or layout.records_gradients:
        return
    layout.library.mark_written((logits,))
    # The signature leaves out the grad mode, the mask's contents, and lazy negation (which only
    # strided columns can have).
    is_dense = layout.column_stride == layout.itemsize
    if signature and is_dense and not (logits.requires_grad or plan.is_sampled):
        remember(repeats, signature, (plan.launch, selection, layout.library.mark_written))
