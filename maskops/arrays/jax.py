"""JAX arrays and tracers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from maskops.arrays.immutable import ImmutableLibrary
from maskops.arrays.library import Array


class JaxLibrary(ImmutableLibrary):
    name = "jax"
    module = jax.numpy

    def is_traced(self, array: Array) -> bool:
        return isinstance(array, jax.core.Tracer)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)


LIBRARY = JaxLibrary()
