"""Finds the library that owns an array, looking only at those already imported."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Hashable
from functools import cache

from maskops.arrays.library import Array, Device, Layout, Library, as_rows
from maskops.runtime.process import remember, setup_lock

_ARRAY_CLASSES = {
    "numpy": ("numpy", "ndarray"),
    "torch": ("torch", "Tensor"),
    "cupy": ("cupy", "ndarray"),
    "jax": ("jax", "Array"),
    "mlx": ("mlx.core", "array"),
}

LIBRARY_BY_TYPE: dict[type, Library] = {}
SIGNATURE_BY_TYPE: dict[type, Callable[[Array], Hashable]] = {}
PAIR_SIGNATURE_BY_TYPE: dict[type, Callable[[Array, Array], Hashable]] = {}
_layouts: dict[Hashable, Layout] = {}


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # An import hook has blocked it.
        return False


@cache
def library_named(name: str) -> Library:
    if name not in _ARRAY_CLASSES:
        raise ValueError(f"library is {name!r}; expected one of {', '.join(_ARRAY_CLASSES)}")
    with setup_lock:
        return importlib.import_module(f"maskops.arrays.{name}").LIBRARY


def is_dispatched_tensor(array: Array) -> bool:
    """True for tensors with no memory of their own to point at, such as DTensor and FakeTensor."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and isinstance(array, torch.Tensor)
        and type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def library_of(
    array: Array, argument: str = "array", expected: str = "a torch, NumPy, CuPy, JAX or MLX array"
) -> Library:
    kind = type(array)
    if kind in LIBRARY_BY_TYPE:
        return LIBRARY_BY_TYPE[kind]
    for name, (module, array_class) in _ARRAY_CLASSES.items():
        if isinstance(array, getattr(sys.modules.get(module), array_class, ())):
            if is_dispatched_tensor(array):
                break
            library = LIBRARY_BY_TYPE[kind] = library_named(name)
            if library.is_mutable:
                SIGNATURE_BY_TYPE[kind] = library.signature
                PAIR_SIGNATURE_BY_TYPE[kind] = library.pair_signature or pair_signature
            return library
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    raise TypeError(f"{argument} has type {name}; expected {expected}")


def optional_signature(array: Array | None) -> Hashable:
    return None if array is None else SIGNATURE_BY_TYPE[type(array)](array)


def pair_signature(logits: Array, bitmask: Array | None) -> Hashable:
    return SIGNATURE_BY_TYPE[type(logits)](logits), optional_signature(bitmask)


def layout_of(array: Array, *names: str) -> Layout:
    """Cached. `names` are the `argument` and `expected` of an error about the array's type."""
    try:
        signature = SIGNATURE_BY_TYPE[type(array)](array)
    except (KeyError, RuntimeError):
        return library_of(array, *names).layout(array)
    layout = _layouts.get(signature)
    if layout is None:
        layout = library_of(array).layout(array)
        remember(_layouts, signature, layout)
    return layout


def adopted(array: Array, library: Library, device: Device) -> Array:
    """`array`, from any library, as one of `library`'s on `device`."""
    return library.adopt(array, layout_of(array), device)


def to_numpy(array: Array) -> Array:
    return library_of(array).to_numpy(array)


def numpy_rows(array: Array) -> Array:
    """A 2-D NumPy view of a host array's bits, as unsigned integers of the same size."""
    view = to_numpy(array)
    return as_rows(view.view(f"u{view.itemsize}"))
