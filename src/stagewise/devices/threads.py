"""Uses fewer threads while other programs take the cores.

A product ends only when its last thread does, and a decode step has hundreds of short products. So one thread that has
to share its core slows all of them down, and going without it is faster.
"""

import contextlib
import math
import time
from pathlib import Path

import torch

_WINDOW_SECONDS = 0.2  # of work, between two looks
_RETRY_SECONDS = 3.0
_CROWDED = 0.3  # threads that were waiting for a core, on average
_THREADS = Path("/proc/self/task")


class ThreadGovernor:
    """Watches how long this process's threads wait for a core, which only Linux tells. Elsewhere it does nothing."""

    def __init__(self) -> None:
        self._granted = torch.get_num_threads()
        self._lowered_at = self._worked = 0.0
        self._waited: float | None = None

    def adapt(self, seconds: float) -> None:
        """Count `seconds` of work that has just ended, and change the number of threads if there is cause."""
        if self._waited is None:
            self._waited = _seconds_waited() if self._granted > 1 else None
            return
        self._worked += seconds
        if self._worked < _WINDOW_SECONDS:
            return
        before, self._waited = self._waited, _seconds_waited()
        waiting, self._worked = (self._waited - before) / self._worked, 0.0
        threads = torch.get_num_threads()
        if waiting > _CROWDED and threads > 1:
            # A thread that shares its core with one other waits for half of the time.
            torch.set_num_threads(max(1, threads - math.ceil(2 * waiting)))
            self._lowered_at = time.perf_counter()
        elif time.perf_counter() - self._lowered_at > _RETRY_SECONDS:
            self.restore()

    def restore(self) -> None:
        if torch.get_num_threads() != self._granted:
            torch.set_num_threads(self._granted)
        self._waited, self._worked = None, 0.0


def _seconds_waited() -> float:
    nanoseconds = 0
    for file in _THREADS.glob("*/schedstat"):
        with contextlib.suppress(OSError, IndexError):  # the thread has ended
            nanoseconds += int(file.read_text().split()[1])
    return nanoseconds / 1e9
