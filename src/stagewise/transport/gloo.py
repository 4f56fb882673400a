"""backend=gloo: send and recv in a group of two for each link, so only links that the partition needs connect."""

import functools
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from stagewise.net.channel import MAX_MESSAGE_BYTES
from stagewise.transport.codec import Bytes, MalformedMessage
from stagewise.transport.link import Link, Site, ThreadedLink
from stagewise.transport.store import BoardStore

_NEVER = timedelta(days=3650)  # stagewise keeps its own deadlines
_SIZE, _BODY = 0, 1


def connect(site: Site) -> Link:
    return GlooLink(site)


class GlooLink(ThreadedLink):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        store = BoardStore(site.board)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=site.address)]
        options._timeout = _NEVER
        options._threads = 1
        # All workers go through their links in one global order, so that none waits in a circle.
        for peer in sorted(site.peers):
            low, high = sorted((site.rank, peer))
            group = gloo(dist.PrefixStore(f"{low}-{high}", store), int(site.rank == high), 2, options)
            other = int(peer == high)
            self._serve(peer, functools.partial(_write, group, other), functools.partial(_read, group, other))

    def close(self) -> None:
        """A pending recv cannot be cancelled; the sockets close with the process."""


def _write(group: Any, other: int, message: Bytes) -> None:
    size = group.send([torch.tensor([len(message)])], other, _SIZE)
    body = group.send([torch.from_numpy(message)], other, _BODY)
    size.wait()
    body.wait()


def _read(group: Any, other: int) -> Bytes:
    size = torch.zeros(1, dtype=torch.long)
    group.recv([size], other, _SIZE).wait()
    if not 0 < int(size) <= MAX_MESSAGE_BYTES:
        raise MalformedMessage(f"a message of {int(size)} bytes was announced")
    message = np.empty(int(size), np.uint8)
    group.recv([torch.from_numpy(message)], other, _BODY).wait()
    return message
