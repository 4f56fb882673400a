"""backend=gloo: send and recv in a group of two for each link, so only links that the partition needs connect.

Gloo sends only once the receiver has offered a buffer, so announcing a size first would cost a second round. Instead a
buffer is always on offer. Most messages fit it; of a longer one it takes the start, which tells how much follows.
"""

import functools
import queue
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagewise.transport.codec import Bytes, announced_length
from stagewise.transport.groups import gloo_group
from stagewise.transport.link import Link, LinkSettings

_OFFERED_BYTES = 1 << 20
_START, _REST = 0, 1


def connect(settings: LinkSettings) -> Link:
    return GlooLink(settings)


class GlooLink(Link):
    def __init__(self, settings: LinkSettings) -> None:
        super().__init__(settings)
        # All workers go through their links in one global order, so that none waits in a circle.
        self._pairs = {peer: self._connect(peer) for peer in sorted(settings.peers)}
        for peer, pair in self._pairs.items():
            self._keep_doing(peer, functools.partial(self._receive_next, peer))
            self._keep_doing(peer, pair.release_sent)

    def _connect(self, peer: int) -> "Pair":
        ends = sorted((self.settings.rank, peer))
        return Pair(gloo_group(self.settings, "link", ends), ends.index(peer))

    def _receive_next(self, peer: int) -> None:
        self._deliver(peer, self._pairs[peer].read())

    def _transmit(self, peer: int, message: Bytes, aside: Sequence[Tensor]) -> None:
        try:
            self._pairs[peer].write(message)
        except RuntimeError as error:
            self._lose(peer, error)

    def close(self) -> None:
        """Do nothing: a pending recv cannot be cancelled, and the sockets close with the process."""


class Pair:
    """A Gloo group of two workers, used as a stream of messages in each direction."""

    def __init__(self, group: Any, other: int) -> None:
        self._group, self._other = group, other
        self._landing = torch.empty(_OFFERED_BYTES, dtype=torch.uint8)
        self._offer = group.recv([self._landing], other, _START)
        self._under_way: list[Any] = []
        self._under_way_bytes = 0
        self._to_release: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()

    def write(self, message: Bytes) -> None:
        for tag, part in ((_START, message[:_OFFERED_BYTES]), (_REST, message[_OFFERED_BYTES:])):
            if len(part):
                self._under_way.append(self._group.send([torch.from_numpy(part)], self._other, tag))
        # A send must be kept until it has been waited for. Waking a thread for each would cost more than sending.
        self._under_way_bytes += len(message)
        if self._under_way_bytes > _OFFERED_BYTES or len(self._under_way) > 64:
            self._to_release.put(self._under_way)
            self._under_way, self._under_way_bytes = [], 0

    def release_sent(self) -> None:
        for send in self._to_release.get():
            send.wait()

    def read(self) -> Bytes:
        self._offer.wait()
        start = self._landing.numpy()
        message = np.empty(announced_length(start), np.uint8)
        message[:_OFFERED_BYTES] = start[: len(message)]
        self._offer = self._group.recv([self._landing], self._other, _START)
        if len(message) > _OFFERED_BYTES:
            self._group.recv([torch.from_numpy(message[_OFFERED_BYTES:])], self._other, _REST).wait()
        return message
