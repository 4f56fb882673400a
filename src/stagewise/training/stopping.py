"""Errors that end a run but leave its weights good, so that all workers can still save."""

import contextlib
import traceback
from collections.abc import Iterator

from stagewise.common.tracebacks import describe_exception
from stagewise.errors import Fault, StagewiseError, WeightsLost
from stagewise.messages.control import Stopped
from stagewise.transport.link import Alarm, Link, LinkLost


@contextlib.contextmanager
def between_steps() -> Iterator[None]:
    """Turn errors into `Stopped`, around work that changes no weights."""
    try:
        yield
    except (Stopped, LinkLost, Fault):
        raise
    except Alarm as alarm:
        raise Stopped(str(alarm), alarm.peer) from None
    except (Exception, SystemExit) as error:
        raise Stopped(logged_message(error), 0) from None


@contextlib.contextmanager
def leading_evaluation(link: Link) -> Iterator[None]:
    """Wrap an evaluation on worker 0. If a worker fails or a signal comes, all drop the batches under way."""
    try:
        with between_steps(), link.heeding_alarms():
            yield
    except Stopped:
        link.raise_alarm(link.settings.peers, "")
        raise


@contextlib.contextmanager
def following_evaluation(link: Link) -> Iterator[None]:
    """Wrap one evaluated batch on another worker, which reports errors to worker 0 and awaits its next command."""
    try:
        with between_steps(), contextlib.suppress(Alarm), link.heeding_alarms():
            yield
    except Stopped as why:
        link.raise_alarm([0], str(why))


@contextlib.contextmanager
def dropping_unread_step(link: Link) -> Iterator[None]:
    """Wrap a step on any worker. If one cannot read its streamed weights, all drop the step, and worker 0 stops."""
    try:
        with link.heeding_alarms():
            yield
    except (WeightsLost, Alarm) as error:
        if link.settings.rank == 0:
            link.raise_alarm(link.settings.peers, "")
            raise Stopped(str(error), error.peer if isinstance(error, Alarm) else 0) from None
        if isinstance(error, WeightsLost):
            link.raise_alarm([0], str(error))


def logged_message(error: BaseException) -> str:
    """Print the error in full, for the worker's log, and return what the user is told of it."""
    traceback.print_exception(error)
    return str(error) if isinstance(error, StagewiseError) else describe_exception(error)
