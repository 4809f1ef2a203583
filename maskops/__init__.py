"""Set each logit that a packed token bitmask forbids to -inf, in place."""

from maskops.backend import Backend, BackendError
from maskops.bitmask import allocate_token_bitmask, pack_token_bitmask, unpack_token_bitmask
from maskops.choosing import masked_argmax, masked_sample
from maskops.diagnostics import available_backends, explain
from maskops.masking import apply_token_bitmask_inplace
from maskops.patch import patch_xgrammar
from maskops.registry import register_backend
from maskops.rows import Selection
from maskops.spec import Spec
from maskops.warming import warmup

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "BackendError",
    "Selection",
    "Spec",
    "allocate_token_bitmask",
    "apply_token_bitmask_inplace",
    "available_backends",
    "explain",
    "masked_argmax",
    "masked_sample",
    "pack_token_bitmask",
    "patch_xgrammar",
    "register_backend",
    "unpack_token_bitmask",
    "warmup",
]
