"""Maps names to lazily imported backends."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from functools import cache

from maskops.arrays.lookup import is_installed
from maskops.contract.backend import Backend
from maskops.dispatch.caches import forget_plans
from maskops.runtime.process import setup_lock

ENTRY_POINT_GROUP = "maskops.backends"

_XGRAMMAR_NAMES = {
    "cpu": ("cpu-numba", "cpu-numpy"),
    "cuda": ("cuda-cupy", "triton", "numba-cuda"),
    "torch-native": ("torch-compile",),
}


class Entry:
    """A backend's name and how to get it."""

    def __init__(self, name: str, load: Callable[[], object], needs: tuple[str, ...] = ()) -> None:
        self.name = name
        self.install_command = f'pip install "maskops-kernels[{name}]"' if needs else None
        self._load, self._needs = load, needs
        self._backend: Backend | None = None

    def missing(self) -> list[str]:
        return [] if self._backend else [name for name in self._needs if not is_installed(name)]

    def backend(self) -> Backend:
        with setup_lock:
            if self._backend is None:
                self._backend = _instance(self._load())
            return self._backend


def _instance(backend: object) -> Backend:
    if isinstance(backend, type) and issubclass(backend, Backend):
        return backend()
    if not isinstance(backend, Backend):
        raise TypeError(f"backend is {backend!r}; expected a maskops.Backend or a subclass")
    return backend


def _built_in(name: str, module: str, *needs: str) -> Entry:
    return Entry(name, lambda: importlib.import_module(f"maskops.backends.{module}").BACKEND, needs)


BUILT_IN = {
    entry.name: entry
    for entry in (
        _built_in("triton", "triton.backend", "triton"),
        _built_in("cuda-cupy", "cuda_cupy.backend", "cupy"),
        _built_in("numba-cuda", "numba_cuda.backend", "numba_cuda"),
        _built_in("cpu-numba", "cpu_numba.backend", "numba"),
        _built_in("cpu-numpy", "cpu_numpy"),
        _built_in("torch-compile", "torch_compile.backend", "torch"),
    )
}
_registered: dict[str, Entry] = {}


def canonical(name: object, source: str = "backend") -> str:
    if not isinstance(name, str):
        raise TypeError(f"{source} is {name!r}; expected a backend's name")
    return name.strip().lower().replace("_", "-")


def _is_reserved(name: str) -> bool:
    return name in ("", "auto") or name in BUILT_IN or name in _XGRAMMAR_NAMES


def register_backend(name: str, backend: Backend | type[Backend]) -> None:
    """Makes `backend` available as `name`, in place of any earlier plugin of that name."""
    name = canonical(name, "name")
    if _is_reserved(name):
        raise ValueError(f"name is {name!r}, which maskops uses itself; expected another")
    instance = _instance(backend)
    with setup_lock:
        _registered[name] = Entry(name, lambda: instance)
        forget_plans()


@cache
def _installed_plugins() -> dict[str, Entry]:
    from importlib.metadata import entry_points  # Slow, and built-in backends never need it.

    loaders = {canonical(point.name): point.load for point in entry_points(group=ENTRY_POINT_GROUP)}
    return {name: Entry(name, load) for name, load in loaders.items() if not _is_reserved(name)}


def entries() -> Iterator[Entry]:
    yield from BUILT_IN.values()
    yield from (_installed_plugins() | _registered).values()


def find(name: str) -> Entry | None:
    return next((entry for entry in entries() if entry.name == name), None)


def named(name: str, source: str = "backend") -> list[Entry]:
    """The backend that a canonical name stands for, or the nearest ones for xgrammar's names."""
    if name in _XGRAMMAR_NAMES:
        return [BUILT_IN[nearest] for nearest in _XGRAMMAR_NAMES[name]]
    entry = find(name)
    if entry is None:
        names = ", ".join(entry.name for entry in entries())
        raise ValueError(f"{source} is {name!r}; expected auto or one of {names}")
    return [entry]
