"""backend=rpc: each message is one call over TensorPipe. No other file imports torch.distributed.rpc."""

import os
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import rpc

from stagewise.errors import StagewiseError
from stagewise.transport.codec import Bytes
from stagewise.transport.link import Link, Site
from stagewise.transport.store import BoardStore

_link: "RpcLink"


def device_maps(site: Site) -> dict[int, dict[Any, Any]]:
    """For each peer that tensors reach from GPU to GPU: this worker's device, and the peer's."""
    own = site.sole_gpu(site.rank) if site.backend.device_maps else None
    return {peer: {own: theirs} for peer in site.peers if own and (theirs := site.sole_gpu(peer))}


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
        maps = device_maps(site)
        self._mapped = {peer: torch.device(*own) for peer, own in maps.items()}
        options = rpc.TensorPipeRpcBackendOptions(
            init_method="stagewise://",
            num_worker_threads=2,
            rpc_timeout=0,  # stagewise keeps its own deadlines
            _transports=["uv"],  # the others spin, or pick InfiniBand by themselves
            _channels=["basic", *(["cuda_ipc", "cuda_basic"] if maps else [])],  # the others open a dozen more ports
            device_maps={f"worker-{peer}": own for peer, own in maps.items()},
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rpc.init_rpc(f"worker-{site.rank}", rank=site.rank, world_size=site.workers, rpc_backend_options=options)
        if any("rpc is deprecated" in str(warning.message) for warning in caught):
            self.warning = (
                f"torch {torch.__version__} deprecates RPC. backend=gloo learns the same, and so do grpc and nccl."
            )
        self._peers = {peer: rpc.get_worker_info(f"worker-{peer}") for peer in site.peers}

    def _transmit(self, peer: int, message: Bytes, aside: Sequence[Tensor]) -> None:
        # The replies carry nothing but errors, so they are looked at in passing and never awaited.
        while self._calls and self._calls[0][1].done():
            called, reply = self._calls.popleft()
            try:
                reply.wait()
            except RuntimeError as error:
                self._lose(called, error)
        arguments = (self.site.rank, torch.from_numpy(message), *aside)
        self._calls.append((peer, rpc.rpc_async(self._peers[peer], _accept, arguments)))

    def _carries(self, peer: int, tensor: Tensor) -> bool:
        return peer in self._mapped and tensor.device == self._mapped[peer]

    def close(self) -> None:
        # A graceful shutdown waits for every peer, for ever.
        rpc.shutdown(graceful=False)


def _accept(peer: int, message: Tensor, *aside: Tensor) -> None:
    for tensor in aside:  # it arrives on a stream of the call's own
        computing = torch.cuda.default_stream(tensor.device)
        computing.wait_stream(torch.cuda.current_stream(tensor.device))
        tensor.record_stream(computing)
    _link._deliver(peer, message.numpy(), aside)
