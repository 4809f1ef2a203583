"""Builds a call's arrays as strided views into guarded buffers, in any library."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from maskops.arrays.library import HOST, Array, Device
from maskops.arrays.lookup import adopted, library_named, library_of, to_numpy
from maskops.testing.reference import forbidden_places

DTYPES: dict[str, Any] = {
    "float32": np.float32,
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
    "float64": np.float64,
}

ARRANGEMENTS: dict[str, Callable[[int, int], tuple[int, int]]] = {
    "contiguous": lambda rows, width: (width, 1),
    "padded": lambda rows, width: (width + 271, 1),
    "every other row": lambda rows, width: (2 * width, 1),
    "every other column": lambda rows, width: (2 * width + 1, 2),
    "transposed": lambda rows, width: (1, rows),
    "reversed": lambda rows, width: (-width, -1),
    "expanded": lambda rows, width: (0, 1),
}
"""Row and column strides, in elements."""

MASKS = ("half", "lopsided", "runs", "few", "most", "none", "all")
"""How many tokens are masked."""


@dataclass(frozen=True)
class Case:
    rows: int = 3
    width: int = 333
    dtype: str = "float32"
    masks: str = "lopsided"
    arrangement: str = "contiguous"
    misalignment: int = 0
    guard: int = 64
    """Elements on each side of the view; with none, a memory checker sees stray reads too."""
    bitmask_shape: tuple[int, int] | None = None
    bitmask_arrangement: str = "contiguous"
    bitmask_dtype: str = "int32"
    one_dimensional: bool = False
    on_host: frozenset[str] = frozenset()
    """Which of bitmask, indices and bitmask_indices stay on the host, as NumPy or as lists."""
    index_dtype: str = "int64"
    options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0


class Guarded:
    """A 2-D array as a view into a larger buffer, with the same layout on the host."""

    def __init__(self, values: Array, arrangement: str, before: int, after: int) -> None:
        self.shape, self.strides = values.shape, ARRANGEMENTS[arrangement](*values.shape)
        reach = [
            (max(size, 1) - 1) * step for size, step in zip(self.shape, self.strides, strict=True)
        ]
        self.offset = before - sum(min(step, 0) for step in reach)
        size = before + sum(map(abs, reach)) + 1 + after
        self.buffer = np.full(size * values.itemsize, 0x5A, np.uint8).view(values.dtype)
        self.values = self._view_of(self.buffer)
        self.values[...] = values

    def _view_of(self, buffer: Array) -> Array:
        library = library_of(buffer)
        if library.name == "torch":
            return buffer.as_strided(self.shape, self.strides, self.offset)
        start, strides = self.offset * buffer.itemsize, [s * buffer.itemsize for s in self.strides]
        if library.name == "cupy":
            return library.module.ndarray(self.shape, buffer.dtype, buffer.data + start, strides)
        return np.ndarray(self.shape, buffer.dtype, buffer, start, strides)

    def place(self, library: str, device: Device, dtype: str) -> Array:
        target = library_named(library)
        self._placed = adopted(self.buffer.view(f"i{self.buffer.itemsize}").copy(), target, device)
        kind = getattr(target.module, dtype) if library == "torch" else DTYPES.get(dtype, dtype)
        return self._view_of(self._placed.view(kind))

    def assert_placed_equals_host(self) -> None:
        found = to_numpy(self._placed)
        np.testing.assert_array_equal(found, self.buffer.view(found.dtype))


def random_words(rng: np.random.Generator, shape: tuple[int, int], kind: str) -> Array:
    rows, words = shape
    if kind == "runs":
        kinds = rng.integers(0, 3, (rows, words // 40 + 1)).repeat(40, axis=1)[:, :words]
        return np.choose(kinds, [0, 2**32 - 1, rng.integers(0, 2**32, shape)]).astype(np.uint32)
    shares: dict[str, list[float]] = {
        "half": [0.5],
        "few": [0.999],
        "most": [0.002],
        "none": [1],
        "all": [0],
    }
    share = rng.choice(shares.get(kind, [0.002, 0.3, 0.96]), (rows, 1))
    allowed = rng.random((rows, 32 * words)) < share
    return np.packbits(allowed, axis=1, bitorder="little").view(np.uint32)


def random_logits(rng: np.random.Generator, shape: tuple[int, int], dtype: str) -> Array:
    """Each row is one of: any bits at all, ordinary numbers, many ties, or special values."""
    kind = np.dtype(DTYPES[dtype])
    noise = np.frombuffer(rng.bytes(math.prod(shape) * kind.itemsize), kind).reshape(shape)
    forms = [
        noise,
        rng.normal(size=shape).astype(kind),
        rng.choice([-1.0, -0.0, 0.0], shape).astype(kind),
        rng.choice([-math.inf, -math.inf, 1.0, math.inf], shape).astype(kind),
        np.full(shape, -math.inf).astype(kind),
        (rng.normal(size=shape) * 1e-6).astype(kind),
    ]
    logits = np.empty(shape, kind)
    for row, form in enumerate(rng.choice([0, 0, 1, 1, 2, 3, 4, 5], shape[0])):
        logits[row] = forms[form][row]
    return logits


class Call:
    """A case's arguments, and which logits the reference forbids."""

    def __init__(self, case: Case, target: Target) -> None:
        rng, device, shape = np.random.default_rng(case.seed), target.place, (case.rows, case.width)
        self.guarded = Guarded(
            random_logits(rng, shape, case.dtype),
            case.arrangement,
            case.guard + case.misalignment,
            case.guard,
        )
        words = random_words(
            rng, case.bitmask_shape or (case.rows, -(-case.width // 32)), case.masks
        )
        self.guarded_bitmask = Guarded(words, case.bitmask_arrangement, case.seed % 4, case.guard)
        self.logits = self.guarded.place(target.library, device, case.dtype)
        home = ("numpy", HOST) if "bitmask" in case.on_host else (target.library, device)
        self.bitmask = self.guarded_bitmask.place(*home, case.bitmask_dtype)
        if case.one_dimensional:
            self.logits = self.logits[0]
            self.bitmask = self.bitmask[0] if len(self.bitmask) == 1 else self.bitmask
        self.options = {**case.options, "backend": target.backend}
        for name in {"indices", "bitmask_indices"} & case.options.keys() - case.on_host:
            doubled = np.array(case.options[name], case.index_dtype).repeat(2)
            self.options[name] = target.array(doubled)[::2]
        meaning = {name: value for name, value in case.options.items() if name != "masked_count"}
        places = forbidden_places(shape, self.guarded_bitmask.values.tolist(), **meaning)
        self.forbidden = np.array(places, bool).reshape(shape)

    def assert_masked(self) -> None:
        self.guarded.values[self.forbidden] = -math.inf
        self.assert_as_on_host()

    def assert_as_on_host(self) -> None:
        self.guarded.assert_placed_equals_host()
        self.guarded_bitmask.assert_placed_equals_host()


@pytest.mark.filterwarnings("ignore:maskops. the bitmask covers")
class Target:
    backend: str
    library = "numpy"
    device = "cpu"
    """The kind of device: cpu, cuda, hip, ..."""
    examples = 150
    """How many random cases each property test draws."""
    emulated = False
    """Leaves out the large cases, for a kernel that runs in an interpreter."""

    @property
    def place(self) -> Device:
        return Device(self.device)

    def array(self, values: Array) -> Array:
        return adopted(np.array(values), library_named(self.library), self.place)

    def logits(self, values: Array, dtype: str) -> Array:
        """`values` have to be exact in `dtype`."""
        wide = self.array(np.asarray(values, np.float64 if dtype == "float64" else np.float32))
        return library_named(self.library).cast(wide, dtype)

    def skip_if_emulated(self, is_large: bool = True) -> None:
        if self.emulated and is_large:
            pytest.skip("too large to emulate")

    def for_random_cases(self, check: Callable[[Case], None]) -> None:
        limits = settings(
            max_examples=self.examples,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        limits(given(st.composite(self._random_case)())(lambda case: check(case)))()

    def _random_case(self, draw: Any) -> Case:
        def one_of(*choices: Any) -> Any:
            return draw(st.sampled_from(choices))

        rows = draw(st.integers(1, 5))
        width = one_of(333, 1, 7, 32, 64, 100, 1024, 2048, 4096, 8192, 20_000) + one_of(0, 0, 1, 10)
        width = width % 2500 if self.emulated else width
        offset = one_of(0, 0, 0, 1, 31, 32, 77, 4096)
        words = max(0, -(-(offset + width) // 32) + one_of(0, 0, 0, 3, -1, -9))
        options = {"vocab_offset": offset, "masked_count": one_of(None, 0, width)}
        if words and draw(st.booleans()):
            options["vocab_size"] = draw(st.integers(1, 32 * words))
        on_host = frozenset(n for n in ("bitmask", "indices", "bitmask_indices") if one_of(0, 1))
        names = one_of((), ("indices",), ("bitmask_indices",), ("indices", "bitmask_indices"))
        mask_rows = draw(st.integers(1, 5)) if names else rows
        # Only a kernel sees indices that are on a GPU, so those may be anything.
        unchecked = set(names) - on_host if self.place != HOST else set()

        def entries(name: str, least: int, stop: int, count: int) -> list[int]:
            wild = [-1, -2, stop, 2**31 - 1, -(2**31)] if name in unchecked else []
            return [one_of(*range(least, stop), *wild) for _ in range(count)]

        count = draw(st.integers(0, 6)) if "indices" in names else rows
        if "indices" in names:
            stop = rows if len(names) == 2 else min(rows, mask_rows)
            options["indices"] = entries("indices", 0, stop, count)
        if "bitmask_indices" in names:
            masks = entries("bitmask_indices", -1, mask_rows, count)
            if len(names) == 2 and not unchecked:
                masks = [masks[options["indices"].index(row)] for row in options["indices"]]
            options["bitmask_indices"] = masks
        arrangements = [
            name for name in ARRANGEMENTS if name != "reversed" or self.library != "torch"
        ]
        return Case(
            rows=rows,
            width=width,
            dtype=one_of(*DTYPES),
            masks=one_of(*MASKS),
            arrangement=one_of("contiguous", "padded", *arrangements[:-1]),
            misalignment=one_of(0, 1, 3, 4, 8, 21),
            guard=one_of(64, 64, 0),
            bitmask_shape=(mask_rows, words),
            bitmask_arrangement=one_of("contiguous", *arrangements),
            bitmask_dtype=one_of("int32", "uint32"),
            one_dimensional=rows == 1 and draw(st.booleans()),
            on_host=on_host,
            index_dtype=one_of("int64", "int32"),
            options=options,
            seed=draw(st.integers(0, 2**16)),
        )
