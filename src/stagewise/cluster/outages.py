"""Tells the user when a link falls silent, and when it is back."""

import time
from collections.abc import Mapping

from stagewise.messages.events import Events, LinkFellSilent, LinkReturned
from stagewise.net.silence import Silence, SilenceWatch

_CATCHING_UP_SECONDS = 10.0  # after a host is back, its workers connect again, and their old news arrives


class Outages:
    """Reports silent links by their hosts' names. A silence that lasts for `timeouts.heartbeat` is a fault instead."""

    def __init__(self, events: Events, heartbeat: float) -> None:
        self._events, self._heartbeat = events, heartbeat
        self._watch = SilenceWatch[str]()
        self._explained_until: dict[str, float] = {}  # by host, while its own silence explains that of its workers
        self._between_workers: set[frozenset[str]] = set()

    def look(self, here: str, last_heard: Mapping[str, float]) -> None:
        """Report changes in the links from `here`. `last_heard` has the other hosts that are in the run now."""
        for host, silence in self._watch.look(last_heard).items():
            self._explained_until[host] = time.monotonic() + (
                _CATCHING_UP_SECONDS if silence.is_over else self._heartbeat
            )
            waiting = f"The run waits until that makes {self._heartbeat:g} s (timeouts.heartbeat)."
            self._tell(f"between {here} and {host}", [host], silence, waiting)

    def hear_of(self, one: str, other: str, silence: Silence) -> None:
        """Report what a worker on host `one` has noticed about its peer on host `other`, unless it is known."""
        pair = frozenset((one, other))
        is_explained = any(time.monotonic() < self._explained_until.get(host, 0.0) for host in pair)
        if silence.is_over and pair in self._between_workers:
            self._between_workers.remove(pair)
        elif not (silence.is_over or is_explained or one == other or pair in self._between_workers):
            self._between_workers.add(pair)
        else:
            return
        self._tell("between {} and {}".format(*sorted(pair)), sorted(pair), silence, "The run waits.")

    def forget_workers(self) -> None:
        self._between_workers.clear()

    def _tell(self, link: str, hosts: list[str], silence: Silence, waiting: str) -> None:
        if silence.is_over:
            self._events.note(f"The link {link} is back, after {silence.seconds:.0f} s.")
            self._events.emit(LinkReturned(link, silence.seconds))
        else:
            self._events.note(f"The link {link} has been silent for {silence.seconds:.0f} s. {waiting}")
            self._events.emit(LinkFellSilent(link, hosts))
