"""Masks logits with a packed token bitmask, and chooses the next token."""

from maskops.contract.backend import Backend, BackendError
from maskops.contract.sampling import SAMPLING_FEATURES, Sampled, Sampling
from maskops.contract.selection import Selection
from maskops.contract.spec import Spec
from maskops.dispatch.diagnostics import available_backends
from maskops.dispatch.registry import register_backend
from maskops.integrations.patching import patch_llguidance, patch_outlines, patch_xgrammar
from maskops.ops.bitmask import (
    allocate_token_bitmask,
    count_allowed_tokens,
    gather_token_bitmask,
    pack_token_bitmask,
    unpack_token_bitmask,
)
from maskops.ops.explaining import explain
from maskops.ops.masking import apply_token_bitmask, apply_token_bitmask_inplace
from maskops.ops.sampling import masked_argmax, masked_sample
from maskops.ops.warming import warmup

__version__ = "0.2.0"

__all__ = [
    "SAMPLING_FEATURES",
    "Backend",
    "BackendError",
    "Sampled",
    "Sampling",
    "Selection",
    "Spec",
    "allocate_token_bitmask",
    "apply_token_bitmask",
    "apply_token_bitmask_inplace",
    "available_backends",
    "count_allowed_tokens",
    "explain",
    "gather_token_bitmask",
    "masked_argmax",
    "masked_sample",
    "pack_token_bitmask",
    "patch_llguidance",
    "patch_outlines",
    "patch_xgrammar",
    "register_backend",
    "unpack_token_bitmask",
    "warmup",
]
