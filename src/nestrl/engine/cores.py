"""The use of idle cores, in ways that cannot change a result.

torch's rounding can depend on its number of threads, so a job runs on one. Only calls that are
known to give the same bits on any number go through `on_threads`. Threads that share a core wait
for each other and are far slower than one, so their number follows what other processes leave idle.
"""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil
import torch
from torch import Tensor

from nestrl.engine.memory import positive_variable

T = TypeVar("T")

THREADS_VARIABLE = "NESTRL_THREADS"
"""A fixed number of threads, in place of the number of idle cores."""
_MOST_THREADS = 8
_WINDOW_SECONDS = 0.25
_IDLE_SHARE = 0.75
"""A core is idle if so much of it is left, since even a command that waits takes a little."""

# OpenMP's own call, since `torch.set_num_threads` also rebuilds a thread pool and empties caches.
_set_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", lambda count: None)
_local = threading.local()


def usable_cores() -> tuple[Collection[int], int]:
    """The cores that this process may run on, and the most threads that are worth running."""
    every = range(psutil.cpu_count() or 1)
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else every
    most = min(len(cores), psutil.cpu_count(logical=False) or 1, _MOST_THREADS)
    with suppress(OSError, ValueError):  # A container's quota, if it has one.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        most = min(most, quota // period)
    return cores, most


class IdleCores:
    """A count of the cores that other processes have lately left to this one."""

    def __init__(self) -> None:
        self._cores, self._most = usable_cores()
        self._count, self._read_at, self._left = 1, time.monotonic(), self._seconds_left()

    def _seconds_left(self) -> float:
        times = psutil.cpu_times(percpu=True)
        idle = sum(core.idle for at, core in enumerate(times) if at in self._cores)
        return float(time.process_time() + idle)

    def __call__(self) -> int:
        if (seconds := time.monotonic() - self._read_at) > _WINDOW_SECONDS:
            left = self._seconds_left()
            idle = int((left - self._left) / seconds + 1 - _IDLE_SHARE)
            # One more at a time, since another job may see the same idle cores.
            self._count = max(1, min(idle, self._count + 1, self._most))
            self._read_at, self._left = self._read_at + seconds, left
        return self._count


_idle_cores = functools.cache(IdleCores)


@contextmanager
def using_idle_cores(count: Callable[[], int] | None = None) -> Iterator[None]:
    """Let this thread's calls use idle cores, or as many as `count` gives at the time."""
    fixed = positive_variable(THREADS_VARIABLE, "count", "a number of threads, as in 2")
    _local.count = count or (_idle_cores() if fixed is None else lambda: fixed)
    try:
        yield
    finally:
        del _local.count


def threads() -> int:
    """The threads that a call may take now. It is 1 where the user has given torch several."""
    return _local.count() if hasattr(_local, "count") and torch.get_num_threads() == 1 else 1


def side_by_side(calls: Sequence[Callable[[], T]]) -> Iterator[T]:
    """The results in order, worked out two at a time while cores are idle.

    That is far more than threads within a product gain, since half of a pass is other work.
    """

    def on_half(call: Callable[[], T], count: int) -> T:
        with using_idle_cores(lambda: count // 2):
            return call()

    for start in range(0, len(calls), 2):
        pair = calls[start : start + 2]
        # A GPU has no room for two passes, and no use for a second core.
        if (count := threads()) > 1 and pair[1:] and not torch.cuda.is_initialized():
            yield from _pair_of_threads().map(on_half, pair, [count] * 2)
        else:
            yield from (call() for call in pair)


@functools.cache
def _pair_of_threads() -> ThreadPoolExecutor:
    """They are kept, since oneDNN's kernels are cached by thread."""
    return ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(1,))


def on_threads(count: int, function: Callable[..., Tensor], *arguments: object) -> Tensor:
    if count == 1:
        return function(*arguments)
    _set_threads(count)
    try:
        return function(*arguments)
    finally:
        _set_threads(1)
