"""MLX arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from maskops.arrays.immutable import ImmutableLibrary
from maskops.arrays.library import Array, Device


class MlxLibrary(ImmutableLibrary):
    name = "mlx"
    module = mx

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return mx.compile(function)

    def fresh_seed(self, device: Device) -> Array:
        return mx.random.randint(-(2**31), 2**31 - 1, (1,))


LIBRARY = MlxLibrary()
