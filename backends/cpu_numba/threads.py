"""Shares a large CPU call between threads.

numba's own pools each fail either after a fork or under concurrent callers, so neither is used.
Tensors go to torch's OpenMP threads, which are awake after the model's last layer and would crowd
out any others. Everything else goes to Python threads, which take far longer to wake.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numba

from maskops.backends.arguments import packer
from maskops.backends.cpu_numba.bitmask import Share
from maskops.contract.spec import Spec
from maskops.runtime import internals, process

_SOLO_LOGITS = 100_000
"""How much a call does alone. Its pace so far tells whether the rest is worth sharing."""

_OPENMP_LOGITS = 400_000
_LOGITS_PER_PYTHON_THREAD = 3_000_000
_MOST_PYTHON_THREADS = 8  # Memory is the limit by then.

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)  # Calls release the GIL.
_pack_share = packer(Share)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_PYTHON_THREADS - 1, thread_name_prefix="maskops")


process.after_fork(_pool.cache_clear)


def row_runner(address: int, spec: Spec) -> Callable[[int, bytes, object], None]:
    """Runs the kernel at `address`, given a count of entries, its call after the `Share`, and the
    objects that the call points into."""
    kernel, library = _KERNEL(address), spec.logits.library
    openmp = _torch_openmp() if library.name == "torch" else None

    def run(entries: int, arguments: bytes, owners: object) -> None:
        done = kernel(_pack_share(_SOLO_LOGITS, 0, entries, 0, 0) + arguments)
        if done < entries:
            share(done, entries, arguments, owners)

    def share(done: int, entries: int, arguments: bytes, owners: object) -> None:
        def call(start: int, stop: int, team: tuple[int, int] = (0, 0)) -> bytes:
            return _pack_share(sys.maxsize, start, stop, *team) + arguments

        work = (entries - done) * _SOLO_LOGITS // done
        torch, limit = sys.modules.get("torch"), numba.config.NUMBA_NUM_THREADS
        threads = torch.get_num_threads() if torch else limit
        # OpenMP hangs in a forked child, and rebuilds its team if given another size.
        if openmp and work >= _OPENMP_LOGITS and 1 < threads <= limit and not process.has_forked:
            run_team, team = openmp
            run_team(kernel, call(done, entries, team), threads, 0)
            return
        threads = min(threads, limit, _MOST_PYTHON_THREADS, work // _LOGITS_PER_PYTHON_THREAD)
        if threads <= 1:
            kernel(call(done, entries))
            return
        cuts = [done + (entries - done) * part // threads for part in range(threads + 1)]
        _run_on_python_threads(kernel, [call(*part) for part in pairwise(cuts)], owners)

    return run


@cache
def _torch_openmp() -> tuple[Any, tuple[int, int]] | None:
    """None where torch is built with another kind of threads."""
    symbols = ctypes.CDLL(internals.torch_library_path)
    if not hasattr(symbols, "GOMP_parallel"):
        return None
    number, size = (
        ctypes.cast(function, ctypes.c_void_p).value or 0
        for function in (symbols.omp_get_thread_num, symbols.omp_get_num_threads)
    )
    return symbols.GOMP_parallel, (number, size)


def _run_on_python_threads(
    kernel: Callable[[bytes], int], calls: list[bytes], owners: object
) -> None:
    """After an interrupt, no helper starts, and those that have started finish first. Each also
    holds the `owners`, so that even a second interrupt cannot free memory that it writes."""
    is_over, running = threading.Event(), [threading.Lock() for _ in calls]

    def run_part(number: int, owners: object) -> None:
        with running[number]:
            if calls[number] and not is_over.is_set():
                kernel(calls[number])
                calls[number] = b""

    try:
        with suppress(RuntimeError):  # Once the main thread has ended, the pool takes no work.
            for number in range(1, len(calls)):
                _pool().submit(run_part, number, owners)
        for number in range(len(calls)):  # Waits for each part, or does it if no helper has.
            run_part(number, owners)
    finally:
        is_over.set()
        for lock in running:
            with lock:
                pass
