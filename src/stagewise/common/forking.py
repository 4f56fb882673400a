"""Runs the user's code in a child process, so that it leaves nothing behind in this one."""

import multiprocessing
import signal
from collections.abc import Callable
from typing import TypeVar

import torch

from stagewise.common.tracebacks import describe_exception
from stagewise.errors import StagewiseError

T = TypeVar("T")


def in_a_child(work: Callable[[], T], seconds: float | None = None) -> T:
    """Return `work()` from a fork, since layers may cache results, change their state and draw random numbers."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run() -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # a signal to the whole job must not look like a crash here
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        try:
            sender.send(work())
        except StagewiseError as error:
            sender.send(error)
        except BaseException as error:
            sender.send(StagewiseError(f"the model cannot be built:\n{describe_exception(error)}"))

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    sender.close()
    try:
        outcome = receiver.recv() if receiver.poll(seconds) else StagewiseError(f"it took more than {seconds:g} s")
    except EOFError:
        outcome = StagewiseError("the process died while it built and tried the layers. See logs/worker-0.log.")
    child.kill()  # since Python 3.13 it would first run the exit handlers that the layers registered
    child.join()
    if isinstance(outcome, StagewiseError):
        raise outcome
    return outcome
