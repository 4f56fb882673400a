"""backend=rpc: each message is one call over TensorPipe. No other file imports torch.distributed.rpc."""

import os
from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import rpc

from stagewise.errors import StagewiseError
from stagewise.transport.codec import Bytes, MalformedMessage
from stagewise.transport.link import Link, Site
from stagewise.transport.store import BoardStore

_link: "RpcLink"


def connect(site: Site) -> Link:
    if not rpc.is_available():
        raise StagewiseError(f"backend=rpc: torch {torch.__version__} has no RPC here. Use backend=gloo or grpc.")
    return RpcLink(site)


class RpcLink(Link):
    def __init__(self, site: Site) -> None:
        global _link
        super().__init__(site)
        _link = self
        self._calls: deque[tuple[int, Any]] = deque()
        # Without both, torch listens on whatever the host's name resolves to, often 127.0.1.1.
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["TP_SOCKET_IFNAME"] = site.interface
        store = BoardStore(site.board)
        dist.register_rendezvous_handler("stagewise", lambda *_, **__: iter([(store, site.rank, site.workers)]))
        options = rpc.TensorPipeRpcBackendOptions(
            init_method="stagewise://",
            num_worker_threads=2,
            rpc_timeout=0,  # stagewise keeps its own deadlines
            _transports=["uv"],  # the others spin, or pick InfiniBand by themselves
            _channels=["basic"],  # the others open a dozen more ports
        )
        rpc.init_rpc(f"worker-{site.rank}", rank=site.rank, world_size=site.workers, rpc_backend_options=options)
        self._peers = {peer: rpc.get_worker_info(f"worker-{peer}") for peer in site.peers}

    def _transmit(self, peer: int, message: Bytes) -> None:
        # The replies carry nothing but errors, so they are looked at in passing and never awaited.
        while self._calls and self._calls[0][1].done():
            called, reply = self._calls.popleft()
            try:
                reply.wait()
            except RuntimeError as error:
                self._lose(called, error)
        arguments = (self.site.rank, torch.from_numpy(message))
        self._calls.append((peer, rpc.rpc_async(self._peers[peer], _accept, arguments)))

    def close(self) -> None:
        # A graceful shutdown waits for every peer, for ever.
        rpc.shutdown(graceful=False)


def _accept(peer: int, message: torch.Tensor) -> None:
    try:
        _link._deliver(peer, message.numpy())
    except MalformedMessage as error:
        _link._lose(peer, error)
