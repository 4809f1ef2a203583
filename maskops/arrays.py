"""Finds the library that owns an array, looking only at those already imported."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from functools import cache

from maskops.layout import Array, Glance, Library

_ARRAY_CLASSES = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray"}

LIBRARY_BY_TYPE: dict[type, Library] = {}
GLANCE_BY_TYPE: dict[type, Callable[[Array], Glance]] = {}


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # An import hook has blocked it.
        return False


@cache
def library_named(name: str) -> Library:
    if name not in _ARRAY_CLASSES:
        raise ValueError(f"library is {name!r}; expected one of {', '.join(_ARRAY_CLASSES)}")
    return importlib.import_module(f"maskops.arrays_{name}").LIBRARY


def is_dispatched_tensor(array: Array) -> bool:
    """True for tensors with no memory of their own to point at, such as DTensor and FakeTensor."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and isinstance(array, torch.Tensor)
        and type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def library_of(
    array: Array, argument: str = "array", expected: str = "a torch, NumPy or CuPy array"
) -> Library:
    library = LIBRARY_BY_TYPE.get(type(array))
    if library is not None:
        return library
    for name, array_class in _ARRAY_CLASSES.items():
        module = sys.modules.get(name)
        if module and isinstance(array, getattr(module, array_class)):
            if is_dispatched_tensor(array):
                break
            library = LIBRARY_BY_TYPE[type(array)] = library_named(name)
            GLANCE_BY_TYPE[type(array)] = library.glance
            return library
    raise TypeError(f"{argument} has type {type(array).__name__}; expected {expected}")


def numpy_rows(array: Array) -> Array:
    """A 2-D NumPy view of a host array's bits, as unsigned integers of the same size."""
    view = library_of(array).to_numpy(array)
    view = view.view(f"u{view.itemsize}")
    return view if view.ndim == 2 else view[None]
