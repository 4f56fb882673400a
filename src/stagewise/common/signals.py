"""The signals that ask a run to save and stop."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def heeded_signals(hangup: bool = True) -> list[signal.Signals]:
    """Return the stop signals to handle. SIGHUP stays ignored if the program started so, as under `nohup`."""
    hangup = hangup and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [number for number in STOP_SIGNALS if hangup or number != signal.SIGHUP]


def report_stop_signals(report: Callable[[int, object], None]) -> None:
    """Handle the stop signals with `report` for good, but not in the children that this process forks.

    The user's code may end such a child with SIGTERM, as a `multiprocessing.Pool` does. The other signals mean "finish
    this step", also where a scheduler sends them to every process, so a child lives on.
    """

    def in_child() -> None:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is report:
                signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else lambda *_: None)
        unblock()

    for number in heeded_signals():
        signal.signal(number, report)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # Python drops a signal that a new child gets before it runs, so SIGTERM is held back until then.
    block, unblock = (
        functools.partial(signal.pthread_sigmask, how, [signal.SIGTERM])
        for how in (signal.SIG_BLOCK, signal.SIG_UNBLOCK)
    )
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)


@contextlib.contextmanager
def on_stop_signal(handle: Callable[[str], None], hangup: bool = True) -> Iterator[None]:
    """Call `handle` with the name of each stop signal, but only in the main thread: Python allows no other."""
    numbers = heeded_signals(hangup) if threading.current_thread() is threading.main_thread() else []
    before = [signal.signal(number, lambda caught, _: handle(signal.Signals(caught).name)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
