"""A torch.distributed store on top of the run's `Store`. Unlike TCPStore, it opens no port."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from stagewise.transport.link import Store

# torch's C++ side keeps no reference to a Python store.
_alive: list["TorchStore"] = []


class TorchStore(dist.Store):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        _alive.append(self)

    def set(self, key: str, value: Any) -> None:
        self._store.post(key, _as_bytes(value))

    def get(self, key: str) -> bytes:
        return self._store.read(key)

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> bytes:
        assert not expected_value, "the store writes each key once"
        return self._store.post(key, _as_bytes(desired_value))

    def clone(self) -> "TorchStore":
        return self

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        for key in keys:
            self._store.read(key)


def _as_bytes(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
