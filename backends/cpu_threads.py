"""Shares a large CPU call between threads.

numba's own thread pools each fail either after a fork or under concurrent callers, so this uses
Python threads around kernels that release the GIL.
"""

from __future__ import annotations

import sys
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache

import numba

from maskops import state

_MOST_THREADS = 8  # Memory is the limit by then.
_LOGITS_PER_THREAD = 2**19  # Less work than this does not repay waking a thread.


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_THREADS - 1, thread_name_prefix="maskops")


state.after_fork(_pool.cache_clear)


def thread_limit() -> int:
    torch = sys.modules.get("torch")
    limit = min(_MOST_THREADS, numba.config.NUMBA_NUM_THREADS)
    return min(limit, torch.get_num_threads()) if torch else limit


def run_rows(kernel: Callable[..., int], entries: int, arguments: tuple[int, ...]) -> None:
    """Starts alone, and calls for help only once the first rows show that the masks are dense."""
    done = kernel(0, _LOGITS_PER_THREAD, 0, entries, *arguments)
    if done >= entries:
        return
    tickets = array("q", [done])
    shared = (0, sys.maxsize, tickets.buffer_info()[0], entries, *arguments)
    threads = min(thread_limit(), (entries - done) // done)
    helpers = []
    try:
        with suppress(RuntimeError):  # Once the main thread has ended, the pool takes no work.
            for _ in range(threads - 1):
                helpers.append(_pool().submit(kernel, *shared))
        kernel(*shared)
    finally:  # Even on an interrupt: the helpers hold addresses into the caller's arrays.
        wait([helper for helper in helpers if not helper.cancel()])
