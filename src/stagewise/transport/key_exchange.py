"""Hands a run's key from rank 0 to a host that shares no file with it, through torchrun's store.

    python -m stagewise.transport.key_exchange HOST PORT TOKEN RANK WORKERS

Rank 0 reads the key from its input, and another rank prints it. Anyone may read that store, so the key is sealed to a
public key that the asking rank has just made.
"""

import hashlib
import os
import sys
import threading
import time
from datetime import timedelta

import torch.distributed as dist
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

_PUBLIC_BYTES = 32
_NONCE = bytes(12)  # each cipher's key seals one message


def _cipher(private: X25519PrivateKey, peer_public: bytes) -> ChaCha20Poly1305:
    secret = private.exchange(X25519PublicKey.from_public_bytes(peer_public))
    return ChaCha20Poly1305(hashlib.sha256(secret).digest())


def ask(store: dist.Store, rank: int) -> bytes:
    private = X25519PrivateKey.generate()
    public = private.public_key().public_bytes_raw()
    store.set(f"ask/{rank}", public.hex())
    answer = bytes.fromhex(store.get(f"answer/{public.hex()}").decode())
    return _cipher(private, answer[:_PUBLIC_BYTES]).decrypt(_NONCE, answer[_PUBLIC_BYTES:], None)


def offer(store: dist.Store, workers: int, key: bytes) -> None:
    """Answer until the process is ended. The store outlives a restart, so a rank's request can be replaced."""
    answered = set()
    while True:
        for name in (f"ask/{rank}" for rank in range(1, workers)):
            if store.check([name]) and (asker_public := store.get(name).decode()) not in answered:
                private = X25519PrivateKey.generate()
                sealed = _cipher(private, bytes.fromhex(asker_public)).encrypt(_NONCE, key, None)
                store.set(f"answer/{asker_public}", (private.public_key().public_bytes_raw() + sealed).hex())
                answered.add(asker_public)
        time.sleep(0.1)


def _end_with_the_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(host: str, port: str, token: str, rank: str, workers: str) -> None:
    key = bytes.fromhex(sys.stdin.readline())
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    store = dist.PrefixStore(f"stagewise/{token}", dist.TCPStore(host, int(port), timeout=timedelta(days=1)))
    if key:
        offer(store, int(workers), key)
    else:
        print(ask(store, int(rank)).hex())


if __name__ == "__main__":
    main(*sys.argv[1:])
