"""backend=rpc: messages are calls over TensorPipe. No other file imports torch.distributed.rpc.

An empty answer costs nearly as much as a message. So a call is left open, and the next message back is its answer.
"""

import functools
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import rpc
from torch.distributed.rpc.functions import async_execution
from torch.futures import Future

from stagewise.errors import StagewiseError
from stagewise.transport.codec import Bytes
from stagewise.transport.link import Link, LinkSettings
from stagewise.transport.store import TorchStore

_MOST_OPEN_CALLS = 16
_LARGEST_HELD_BYTES = 1 << 20
_link: "RpcLink"


def device_maps(settings: LinkSettings) -> dict[int, dict[Any, Any]]:
    """Map this worker's device to the peer's, for each peer that tensors reach from GPU to GPU."""
    gpu = settings.sole_gpu(settings.rank) if settings.backend.device_maps else None
    return {peer: {gpu: peer_gpu} for peer in settings.peers if gpu and (peer_gpu := settings.sole_gpu(peer))}


def connect(settings: LinkSettings) -> Link:
    if not rpc.is_available():
        raise StagewiseError(f"backend=rpc: torch {torch.__version__} has no RPC here. Use backend=grpc.")
    return RpcLink(settings)


class RpcLink(Link):
    def __init__(self, settings: LinkSettings) -> None:
        global _link
        super().__init__(settings)
        _link = self
        self._open_calls: dict[int, deque[Future[Any]]] = {peer: deque() for peer in settings.peers}
        store = TorchStore(settings.store)
        dist.register_rendezvous_handler("stagewise", lambda *_, **__: iter([(store, settings.rank, settings.workers)]))
        maps = device_maps(settings)
        self._mapped = {peer: torch.device(*mapping) for peer, mapping in maps.items()}
        options = rpc.TensorPipeRpcBackendOptions(
            init_method="stagewise://",
            num_worker_threads=2,
            rpc_timeout=0,  # stagewise keeps its own deadlines
            _transports=["uv"],  # the others spin, or pick InfiniBand by themselves
            _channels=["basic", *(["cuda_ipc", "cuda_basic"] if maps else [])],  # the others open a dozen more ports
            device_maps={f"worker-{peer}": mapping for peer, mapping in maps.items()},
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rpc.init_rpc(
                f"worker-{settings.rank}", rank=settings.rank, world_size=settings.workers, rpc_backend_options=options
            )
        if any("rpc is deprecated" in str(warning.message) for warning in caught):
            self.warning = (
                f"torch {torch.__version__} deprecates RPC. backend=grpc learns the same, and so do gloo and nccl."
            )
        self._peers = {peer: rpc.get_worker_info(f"worker-{peer}") for peer in settings.peers}

    def _transmit(self, peer: int, message: Bytes, aside: Sequence[Tensor]) -> None:
        tensor = torch.from_numpy(message)
        if not aside and (answer := self._take_open_call(peer)):
            answer.set_result(tensor)
        else:
            call = rpc.rpc_async(self._peers[peer], _accept, (self.settings.rank, tensor, *aside))
            call.add_done_callback(functools.partial(self._on_answer, peer))

    def _take_open_call(self, peer: int) -> "Future[Any] | None":
        try:
            return self._open_calls[peer].popleft()
        except IndexError:
            return None

    def on_call(self, peer: int, message: Tensor, aside: Sequence[Tensor]) -> "Future[Any]":
        answer: Future[Any] = Future()
        if aside or len(message) > _LARGEST_HELD_BYTES:  # an open call may keep its arguments alive
            answer.set_result(None)
        else:
            self._open_calls[peer].append(answer)
        self._deliver(peer, message.numpy(), aside)
        if len(self._open_calls[peer]) > _MOST_OPEN_CALLS and (oldest := self._take_open_call(peer)):
            oldest.set_result(None)
        return answer

    def _on_answer(self, peer: int, call: "Future[Any]") -> None:
        try:
            if (message := call.value()) is not None:
                self._deliver(peer, message.numpy())
        except RuntimeError as error:
            self._lose(peer, error)

    def _carries(self, peer: int, tensor: Tensor) -> bool:
        return peer in self._mapped and tensor.device == self._mapped[peer]

    def close(self) -> None:
        # A graceful shutdown waits for every peer, for ever.
        rpc.shutdown(graceful=False)


@async_execution  # type: ignore[untyped-decorator]
def _accept(peer: int, message: Tensor, *aside: Tensor) -> "Future[Any]":
    for tensor in aside:  # it arrives on a stream of the call's own
        computing = torch.cuda.default_stream(tensor.device)
        computing.wait_stream(torch.cuda.current_stream(tensor.device))
        tensor.record_stream(computing)
    return _link.on_call(peer, message, aside)
