"""Finds a streamed weight on this host's disk, or puts it there.

A weight that is held as its file has it is read from that file. Any other is converted once, into NAME.bin in
`weight_disk.folder`. NAME.json lists a weight's pieces and its fingerprint, and is written last.
"""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import filelock
import torch

from stagewise.kernels.formats import Matrix
from stagewise.offload.pieces import ALIGNMENT, Extent, Piece
from stagewise.storage import weight_disk
from stagewise.storage.files import write_json
from stagewise.storage.weight_disk import BLOCK, WeightFile, identity_of

Opened = tuple[list[Piece], WeightFile, str]  # the last is the fingerprint


def open_weight(
    key: object, matrices: Callable[[], Iterable[Matrix]], fingerprint: Callable[[], str], place: tuple[str, int] | None
) -> Opened:
    """Return a weight's pieces. Only the first time are they made by `matrices`, and `fingerprint` asked after it.

    `key` is all that the weight depends on, or None if it is of this run alone. `place` is the file and the offset
    at which the pieces lie already, if they do.
    """
    folder = weight_disk.folder()
    try:
        if key is None:
            descriptor, path = tempfile.mkstemp(dir=folder)
            os.close(descriptor)
            with contextlib.ExitStack() as unfinished:
                unfinished.callback(Path(path).unlink, missing_ok=True)
                return _write(matrices(), path), WeightFile(path, is_temporary=True), fingerprint()
        stem = folder / hashlib.sha256(repr((key, place)).encode()).hexdigest()[:32]
        index, path = stem.with_suffix(".json"), place[0] if place else f"{stem}.bin"
        with filelock.FileLock(f"{stem}.lock"):  # replicas on one host want the same weight
            if (found := _read_index(index, path)) is None:
                pieces = _lying_at(matrices(), place[1]) if place else _write(matrices(), path)
                listed = [vars(piece) for piece in pieces]
                write_json(index, {"file": identity_of(path), "fingerprint": fingerprint(), "pieces": listed})
                found = pieces, fingerprint()
            return found[0], WeightFile(path), found[1]
    except OSError as error:
        raise weight_disk.no_room(folder, error) from None


def _read_index(index: Path, path: str) -> tuple[list[Piece], str] | None:
    """Return the pieces and the fingerprint, or None if there is no sound index of the file as it is now."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        stored: dict[str, Any] = json.loads(index.read_bytes())
        if stored["file"] == identity_of(path):
            os.utime(index)
            listed = [entry | {"extents": [Extent(*part) for part in entry["extents"]]} for entry in stored["pieces"]]
            return [Piece(**entry) for entry in listed], stored["fingerprint"]
    return None


def _lying_at(matrices: Iterable[Matrix], offset: int) -> list[Piece]:
    pieces: list[Piece] = []
    for matrix in matrices:
        pieces.append(Piece.of(matrix, pieces[-1].stop if pieces else 0, offset))
        offset += pieces[-1].size
    return pieces


def _write(matrices: Iterable[Matrix], path: str) -> list[Piece]:
    pieces: list[Piece] = []
    with contextlib.ExitStack() as unfinished, open(path, "wb") as file:
        unfinished.callback(Path(path).unlink, missing_ok=True)  # a disk that has filled up gets its room back
        for matrix in matrices:
            file.write(bytes(-file.tell() % BLOCK))
            pieces.append(Piece.of(matrix, pieces[-1].stop if pieces else 0, file.tell()))
            for tensor in matrix.tensors().values():
                file.write(bytes(-file.tell() % ALIGNMENT))
                file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            # A cgroup counts the pages that are not yet written, and cannot take them back.
            file.flush()
            os.fsync(file)
        unfinished.pop_all()
    return pieces
