"""Keeps report.html current while a run trains."""

import contextlib
import threading
import time
from collections.abc import Callable

from stagewise.common.threads import in_a_thread

PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 3, 30
_PAUSE_FOR_EACH_SECOND = 100  # of drawing, so that the page takes at most a hundredth of a core from the workers


class LiveWriter:
    """Calls `write` now, and then every few seconds in a thread, so that it neither waits for a step nor delays one."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._write, self._closing = write, threading.Event()
        self._try()
        self._thread = in_a_thread(self._repeat)

    def _repeat(self) -> None:
        cost = 0.0
        while not self._closing.wait(max(PAUSE_SECONDS, min(cost * _PAUSE_FOR_EACH_SECOND, _LONGEST_PAUSE_SECONDS))):
            began = time.thread_time()
            self._try()
            cost = time.thread_time() - began

    def _try(self) -> None:
        with contextlib.suppress(Exception):  # the last page is written in the same way, and its failure is reported
            self._write()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
