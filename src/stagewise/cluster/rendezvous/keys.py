"""How hosts that were started separately come to hold the same key."""

import contextlib
import hashlib
import hmac
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.net.keys import create_key_file, new_key, read_key_file
from stagewise.net.unix import is_private
from stagewise.storage import shared_disk

DEFAULT_KEY_FILE = "~/.stagewise/key"
_OFFER_AFTER_SECONDS = 8.0  # hosts that share a home folder have joined by then


class KeyFile:
    """`topology.key_file`, which rank 0 makes if it is missing. The hosts share it, or the user copies it."""

    def __init__(self, file: str) -> None:
        self._file = file
        self.advice = (
            f"Copy topology.key_file={file} from that host, as "
            "`mkdir -p ~/.stagewise && scp HOST:.stagewise/key ~/.stagewise/key`."
        )

    def make(self, tell: Callable[[str], None]) -> bytes:
        """Return rank 0's key, and put it where the others will find it."""
        if create_key_file(self._file):
            tell(f"Made {self._file}. Copy it to each host that does not share this disk.")
        return read_key_file(self._file)

    def find(self) -> list[bytes]:
        """Return the keys that another rank can try now."""
        path = Path(self._file).expanduser()
        shared_disk.refresh(path.parent)
        return [read_key_file(self._file)] if os.path.exists(path) else []

    def look_further(self) -> None:
        """Look for the key elsewhere, after none of the keys from `find` has worked."""

    def close(self) -> None:
        """Stop offering the key to other hosts."""


class RunDirectoryKey(KeyFile):
    """A key of this run alone, in the directory that Slurm's tasks share. It lies there only until all have joined."""

    def __init__(self, run_dir: Path, token: str) -> None:
        self._path = run_dir / f".key-{hashlib.sha256(token.encode()).hexdigest()[:12]}"
        self._has_made_key = False
        self.advice = "Put hydra.run.dir on a disk that the nodes share, or name a topology.key_file that all have."

    def make(self, tell: Callable[[str], None]) -> bytes:
        key, self._has_made_key = new_key(), True
        self._path.unlink(missing_ok=True)
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
            if not is_private(os.fstat(stream.fileno())):
                raise StagewiseError(
                    f"The disk of {self._path.parent} cannot keep a file from other users, so the run's key would not "
                    "be safe there. Name a file in your home folder, as topology.key_file=~/.stagewise/cluster-key."
                )
            stream.write(key)
        return key

    def find(self) -> list[bytes]:
        shared_disk.refresh(self._path.parent)
        with contextlib.suppress(OSError), self._path.open("rb") as stream:
            # In a folder that a group may write to, someone else could have put a key of their own.
            if is_private(os.fstat(stream.fileno())):
                return [stream.read(64)]
        return []

    def close(self) -> None:
        if self._has_made_key:
            self._path.unlink(missing_ok=True)


class TorchrunKey(KeyFile):
    """A key that follows from the default key file. A host without that file gets it through torchrun's store."""

    def __init__(self, token: str, store: tuple[str, int], rank: int, workers: int, on_one_host: bool) -> None:
        super().__init__(DEFAULT_KEY_FILE)
        self._token, self._on_one_host = token, on_one_host
        self._arguments = [store[0], str(store[1]), token, str(rank), str(workers)]
        self._exchange: subprocess.Popen[bytes] | None = None
        self._lock, self._is_closed = threading.Lock(), False
        self._received: list[bytes] = []

    def _derived(self, key: bytes) -> bytes:
        """Derive the run's key from the file's, which may open a cloud VM too and so is never handed on."""
        return hmac.digest(key, self._token.encode(), hashlib.sha256)

    def make(self, tell: Callable[[str], None]) -> bytes:
        try:
            key, has_file = self._derived(super().make(lambda _: None)), True
        except StagewiseError:  # as in a container with no home folder
            key, has_file = new_key(), False
        if not (has_file and self._on_one_host):
            offering = threading.Timer(_OFFER_AFTER_SECONDS * has_file, self._start_exchange, [key])
            offering.daemon = True
            offering.start()
        return key

    def find(self) -> list[bytes]:
        if self._exchange and self._exchange.stdout and not self._received and self._exchange.poll() == 0:
            self._received = [bytes.fromhex(self._exchange.stdout.read().split()[-1].decode())]
        with contextlib.suppress(StagewiseError):
            return self._received or [self._derived(key) for key in super().find()]
        return []

    def look_further(self) -> None:
        self._start_exchange(b"")

    def _start_exchange(self, key: bytes) -> None:
        """Start the key exchange in a subprocess, since the store's client needs torch, which must stay out of here."""
        with self._lock:
            if not (self._exchange or self._is_closed):
                command = [sys.executable, "-m", "stagewise.transport.key_exchange", *self._arguments]
                self._exchange = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0
                )
                assert self._exchange.stdin
                self._exchange.stdin.write(f"{key.hex()}\n".encode())

    def close(self) -> None:
        with self._lock:
            exchange, self._exchange, self._is_closed = self._exchange, None, True
        if exchange:
            with exchange:
                exchange.kill()
