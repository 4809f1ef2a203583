"""Checks the sampler's settings, and puts them where a kernel can read them."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from maskops.arrays.library import HOST, Array, Layout
from maskops.arrays.lookup import adopted, layout_of
from maskops.contract.options import is_integer, whole_number
from maskops.contract.sampling import LOGPROBS_AFTER, MAX_TEMPERATURE, Sampling
from maskops.contract.spec import NEGATIVE_INFINITY_BITS, check_reachable

_INTEGERS = ("int32", "int64", "uint32", "uint64", "int16", "uint16", "int8", "uint8")
_NUMBERS = (float, int)
_TOP_P_AFTER = {
    (): (False, False),
    ("top_k",): (True, False),
    ("min_p",): (False, True),
    ("min_p", "top_k"): (True, True),
    ("top_k", "min_p"): (True, True),
}


class _Setting(NamedTuple):
    name: str
    dtype: str
    least: float = -math.inf
    most: float = math.inf
    off: float | None = None
    """What None stands for, if it is allowed."""
    clamp: float | None = None
    """Larger values mean the same as this one."""

    def refuse(self, verb: str, value: object) -> ValueError:
        expected = f"{self.least} or more" if self.most == math.inf else f"{self.least} to 1"
        return ValueError(f"{self.name} {verb} {value}; expected {expected}")

    def number(self, value: Any) -> float:
        if value is None and self.off is not None:
            return self.off
        is_real = self.dtype == "float32"
        if not (is_integer(value) or (is_real and _is_real(value))):
            expected = "a number" if is_real else "an integer"
            raise TypeError(f"{self.name} is {value!r}; expected {expected}")
        if not self.least <= value <= self.most:
            raise self.refuse("is", value)
        value = float(value) if is_real else int(value)
        value = min(value, self.clamp) if self.clamp else value
        return value if is_real else (value + 2**63) % 2**64 - 2**63


_SETTINGS = (
    _Setting("temperature", "float32", 0, clamp=MAX_TEMPERATURE),
    _Setting("top_k", "int64", -1, off=0, clamp=2**31 - 1),
    _Setting("top_p", "float32", 0, 1, off=1.0),
    _Setting("min_p", "float32", 0, 1, off=0.0),
    _Setting("seed", "int64"),
    _Setting("step", "int64"),
)


def _is_real(value: object) -> bool:
    return type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))


class SettingsReader:
    """Turns `masked_sample`'s keywords into a `Sampling`, for logits of one library and device."""

    def __init__(self, logits: Layout) -> None:
        self._library, self._device = library, device = logits.library, logits.device
        self._is_floats = library.vector_test(device, ("float32",))
        self._is_integers = library.vector_test(device, ("int32", "int64"))
        self._is_on_host, self._is_cupy = device == HOST, library.name == "cupy"

    def __call__(
        self, rows: int, temperature: Any, top_k: Any, top_p: Any, min_p: Any, seed: Any,
        step: Any, top_p_after: Any, logprobs: Any, logprobs_after: Any,
    ) -> Sampling:  # fmt: skip
        try:
            after = _TOP_P_AFTER[top_p_after]
        except (KeyError, TypeError):
            after = _read_top_p_after(top_p_after)
        if logprobs is not None:
            logprobs = whole_number("logprobs", logprobs, 0)
        if logprobs_after not in LOGPROBS_AFTER:
            names = ", ".join(LOGPROBS_AFTER)
            raise ValueError(f"logprobs_after is {logprobs_after!r}; expected one of {names}")
        is_greedy = type(temperature) in _NUMBERS and temperature == 0
        if seed is None:
            seed = 0 if is_greedy else self._fresh_seed()
        if self._is_cupy:
            self._refuse_capture("CuPy's memory pool would reuse the call's scratch memory")

        top_k = 0 if top_k is None else top_k
        top_p = 1.0 if top_p is None else top_p
        min_p = 0.0 if min_p is None else min_p
        values: Sequence[Any] = temperature, top_k, top_p, min_p, seed, step
        floats, integers = self._is_floats, self._is_integers
        is_ready = (  # The usual forms, which need no conversion.
            (0 <= temperature <= 1e9 if type(temperature) is float else floats(temperature, rows))
            and (0 <= top_k < 2**31 if type(top_k) is int else integers(top_k, rows))
            and (0 <= top_p <= 1 if type(top_p) is float else floats(top_p, rows))
            and (0 <= min_p <= 1 if type(min_p) is float else floats(min_p, rows))
            and (-(2**63) <= seed < 2**63 if type(seed) is int else integers(seed, rows))
            and (0 <= step < 2**63 if type(step) is int else integers(step, rows))
        )
        if not is_ready or (self._is_on_host and not _are_in_range(values)):
            values = self._read(values, rows)
        if not is_greedy and type(values[4]) is type(values[5]) is int and not self._is_on_host:
            self._refuse_capture(
                "every replay would repeat the same draw; pass seed or step as an integer array "
                "on the GPU, and change it between replays"
            )
        return tuple.__new__(Sampling, (*values, *after, logprobs, logprobs_after))

    def _fresh_seed(self) -> int | Array:
        seed = self._library.fresh_seed(self._device)
        return _random_seed() if seed is None else seed

    def _refuse_capture(self, reason: str) -> None:
        if self._library.is_capturing(self._device):
            raise RuntimeError(f"this call cannot be captured in a CUDA graph: {reason}")

    def _read(self, given: Sequence[Any], rows: int) -> list[Any]:
        values = [self._read_one(*pair, rows) for pair in zip(_SETTINGS, given, strict=True)]
        on_host = [place for place, value in enumerate(values) if isinstance(value, np.ndarray)]
        if self._device == HOST:
            for place in on_host:
                values[place] = adopted(values[place], self._library, HOST)
        elif on_host and self._library.is_mutable:
            name = _SETTINGS[on_host[0]].name
            self._refuse_capture(f"{name} is an array on the host; move it to the GPU")
            packed = np.zeros((len(on_host), 8 * rows), np.uint8)  # One upload serves them all.
            for line, place in zip(packed, on_host, strict=True):
                line[: values[place].nbytes] = values[place].view(np.uint8)
            uploaded = adopted(packed, self._library, self._device)
            for number, place in enumerate(on_host):
                dtype = getattr(self._library.module, _SETTINGS[place].dtype)
                values[place] = uploaded[number, : values[place].nbytes].view(dtype)
        return values

    def _read_one(self, setting: _Setting, value: Any, rows: int) -> Any:
        """A number, a checked NumPy vector, or a vector that is ready on the device."""
        if value is None or isinstance(value, (Real, np.bool_)):
            return setting.number(value)
        is_seed, is_real = setting.name == "seed", setting.dtype == "float32"
        if isinstance(value, (list, tuple, range)):
            entries = [self._seed_if_none(entry) for entry in value] if is_seed else value
            value = np.array([setting.number(entry) for entry in entries], setting.dtype)
        layout = layout_of(
            value, setting.name, "a number, or a list or array with one for each row"
        )
        if layout.dtype not in _INTEGERS and not (
            is_real and layout.dtype in NEGATIVE_INFINITY_BITS
        ):
            expected = "real numbers" if is_real else "integers"
            raise TypeError(f"{setting.name} has dtype {layout.dtype}; expected {expected}")
        shape = tuple(value.shape)
        if shape not in ((), (rows,)) and not (is_seed and shape == (1,)):
            raise ValueError(
                f"{setting.name} has shape {shape}; expected a number or shape ({rows},)"
            )
        check_reachable(setting.name, layout.device, self._device)
        if layout.device != HOST:
            length = 1 if is_seed and shape != (rows,) else rows
            return self._device_vector(value, layout, setting.dtype, length)

        source = layout.library
        value = source.to_numpy(source.cast(value, "float64") if is_real else value)
        if shape != (rows,):
            if not is_seed:
                self._refuse_capture(f"{setting.name} is an array on the host; move it to the GPU")
            return setting.number(value.item())
        if rows and not setting.least <= value.min() <= value.max() <= setting.most:
            is_good = (value >= setting.least) & (value <= setting.most)
            raise setting.refuse("holds", value[~is_good][0])
        value = np.minimum(value, np.float64(setting.clamp)) if setting.clamp else value
        return value.astype(setting.dtype)

    def _seed_if_none(self, entry: Any) -> Any:
        """A row without a seed draws afresh."""
        if entry is not None:
            return entry
        seed = self._library.fresh_seed(self._device)
        return seed if type(seed) is int else _random_seed()

    def _device_vector(self, value: Array, layout: Layout, dtype: str, length: int) -> Array:
        library, device = self._library, self._device
        if not library.is_mutable:
            return value
        if (self._is_floats if dtype == "float32" else self._is_integers)(value, length):
            return value
        shared, vector = (
            library.adopt(value, layout, device),
            library.empty((length,), dtype, device),
        )
        with library.using(device):
            vector[...] = library.cast(shared, dtype)
        if layout.library is not library and not library.is_capturing(device):
            with library.streams(device).host_work():
                library.streams(device).keep_alive(shared)
        return vector


def _are_in_range(values: Sequence[Any]) -> bool:
    """For host vectors that need no conversion. At these lengths, lists are quicker than arrays."""
    for setting, value in zip(_SETTINGS[:4], values, strict=False):
        if type(value) not in _NUMBERS and (entries := value.tolist()):
            most = setting.clamp or setting.most
            if not setting.least <= min(entries) <= max(entries) <= most or math.isnan(
                sum(entries)
            ):
                return False
    return True


def _random_seed() -> int:
    return int.from_bytes(os.urandom(8), "little", signed=True)


def _read_top_p_after(names: Any) -> tuple[bool, bool]:
    if not isinstance(names, (tuple, list, set, frozenset)) or any(
        name not in ("top_k", "min_p") for name in names
    ):
        raise ValueError(f"top_p_after is {names!r}; expected a tuple of 'top_k' and 'min_p'")
    return "top_k" in names, "min_p" in names
