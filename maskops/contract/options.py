"""The options that every call shares."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple, TypeAlias

from maskops.arrays.library import Array

IndexArgument: TypeAlias = "Sequence[int] | Array | None"

_LARGEST_OPTION = 2**62  # Leaves room to add a column in a kernel's 64-bit arithmetic.


class Options(NamedTuple):
    """As the caller gave them; `apply_token_bitmask_inplace` says what they mean."""

    vocab_size: int | None = None
    indices: IndexArgument = None
    bitmask_indices: IndexArgument = None
    vocab_offset: int = 0
    non_blocking: bool = False
    masked_count: int | None = None
    backend: str | None = None


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def whole_number(argument: str, value: Array, least: int) -> int:
    if not is_integer(value):
        raise TypeError(f"{argument} is {value!r}; expected an integer")
    if not least <= int(value) <= _LARGEST_OPTION:
        raise ValueError(f"{argument} is {value}; expected an integer from {least} to 2**62")
    return int(value)
