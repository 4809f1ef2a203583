"""Clocks, in microseconds, and the least time that the memory system allows."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np

from maskops.arrays.library import HOST, Array
from maskops.bench.inputs import Inputs
from maskops.bench.workloads import SUITE_CLOCKS
from maskops.runtime import cuda_driver, internals

_MOST_ROUNDS = 9
_FLUSH_BYTES = 256 * 2**20
_SPIN_CYCLES_PER_SECOND = 3e9  # Above any GPU's clock, so that the spin outlasts the queueing.


def measure(inputs: Inputs, calls: Sequence[Callable[[], object]], seconds: float) -> float:
    """The time of one step, on the clock that suits the workload."""
    if inputs.device == HOST:
        return call_time(calls[0], seconds)
    import torch

    clock = SUITE_CLOCKS.get(inputs.workload.suite, "gpu")
    if clock == "call":
        return call_time(calls[0], 5 * seconds, torch.cuda.synchronize)
    return gpu_time(calls[0], seconds) if clock == "gpu" else finished_time(calls, seconds)


def call_time(
    call: Callable[[], object], seconds: float, finish: Callable[[], None] = lambda: None
) -> float:
    """Wall time per call, back to back: the median of five runs."""

    def run(repeats: int) -> float:
        finish()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        finish()
        return (time.perf_counter() - start) / repeats

    once = run(1)
    if once > seconds / 5:
        return 1e6 * min(once, run(1))
    repeats = round(seconds / 5 / run(1 + int(seconds / 50 / once))) + 1
    return 1e6 * statistics.median(run(repeats) for _ in range(5))


def finished_time(calls: Sequence[Callable[[], object]], seconds: float) -> float:
    """From the call until an idle GPU has finished: each call's median, averaged."""
    import torch

    times: list[list[float]] = [[] for _ in calls]
    finish = torch.cuda.current_stream().synchronize
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 7 or time.perf_counter() < deadline:
        for call, samples in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            finish()
            samples.append(time.perf_counter() - start)
    return 1e6 * statistics.mean(map(statistics.median, times))


@cache
def _flush_buffer() -> Array:
    import torch

    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")


@cache
def _events() -> list[list[Array]]:
    """Few at a time: behind a long queue, even an empty kernel reads up to 0.8 us longer."""
    import torch

    return [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(5)]


def gpu_time(call: Callable[[], object], seconds: float) -> float:
    """The median between events, with a cold L2, queued behind a spin that stands for the model.

    So it is the time that a call adds to a busy stream.
    """
    import torch

    flush, events = _flush_buffer(), _events()
    torch.cuda.synchronize()
    if torch.version.cuda:
        # torch.compile's kernels mark the lines that they read to stay, and those outlast a flush.
        with suppress(cuda_driver.CudaError):  # A GPU that refuses has no such lines.
            cuda_driver.call("cuCtxResetPersistingL2Cache")
    start = time.perf_counter()
    flush.zero_()
    call()
    torch.cuda.synchronize()
    once = time.perf_counter() - start
    rounds = min(_MOST_ROUNDS, 1 + int(seconds / len(events) / once))
    times = []
    for _ in range(rounds):
        internals.spin_gpu(int(len(events) * min(once, 2e-3) * _SPIN_CYCLES_PER_SECOND))
        for before, after in events:
            flush.zero_()
            before.record()
            call()
            after.record()
        torch.cuda.synchronize()
        times += [before.elapsed_time(after) for before, after in events]
    return 1e3 * statistics.median(times)


class Ceilings(NamedTuple):
    launch_microseconds: float
    copy_bytes_per_microsecond: float
    fill_bytes_per_microsecond: float


@cache
def ceilings() -> Ceilings:
    import torch

    source, target = torch.empty(2, 2**28, dtype=torch.int32, device="cuda")
    launch = gpu_time(lambda: internals.spin_gpu(0), 0.02)
    copy = gpu_time(lambda: target.copy_(source), 0.02) - launch
    fill = gpu_time(lambda: target.fill_(1), 0.02) - launch
    return Ceilings(launch, 2 * source.nbytes / copy, target.nbytes / fill)


def memory_floor(inputs: Inputs) -> float:
    """A launch, the bitmask read, each mixed 32-byte sector copied and each masked one filled."""
    words = inputs.words[:: inputs.workload.every]
    itemsize = inputs.steps[0].logits.itemsize
    if itemsize == 8:
        sectors, all_allowed = np.stack([words.view(np.uint8) >> 4, words.view(np.uint8) & 15]), 15
    else:
        sectors, all_allowed = words.view(f"u{4 // itemsize}"), 2 ** (32 // itemsize) - 1
    masked = sectors.size - np.count_nonzero(sectors)
    mixed = np.count_nonzero(sectors != all_allowed) - masked
    launch, copy, fill = ceilings()
    return float(launch + (words.nbytes + 64 * mixed) / copy + 32 * masked / fill)
