"""The process that merges an adapter into weights which must first be rounded, or put together from their parts."""

import functools
import json
import math
import os
import socket
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from stagewise.common.tracebacks import describe_exception
from stagewise.config.typed import convert
from stagewise.errors import StagewiseError
from stagewise.huggingface.conversion import read_tensor
from stagewise.kernels.formats import compact
from stagewise.model.builder import CPU
from stagewise.storage.merging import Merge, Rows
from stagewise.training.checkpoint.tensor_store import read_stored


def main(descriptor: int) -> None:
    """Read a line with the `Merge` and the folder from the socket, merge, and answer only if that fails."""
    owner = socket.socket(fileno=descriptor)
    line = owner.makefile("rb").readline()
    threading.Thread(target=_end_with, args=(owner,), daemon=True).start()
    try:
        fields, folder = json.loads(line)
        merge = convert(Merge, fields)
        merge.write(Path(folder), functools.partial(_as_held, merge))
    except Exception as error:
        is_plain = isinstance(error, StagewiseError | OSError)
        owner.sendall((str(error) if is_plain else describe_exception(error)).encode())
        sys.exit(1)


def _end_with(owner: socket.socket) -> None:
    try:
        owner.recv(1)
    finally:
        os._exit(1)


def _as_held(merge: Merge, name: str) -> Rows:
    """Return the weight's rows through the code that a worker holds it with, so that the values are identical."""
    values = read_tensor(merge.model, name, merge.stored, lambda key: read_stored(merge.stored[key]))
    assert values is not None
    values = values if values.dim() > 1 else values[:, None]
    matrix = compact(values, merge.model.frozen_dtype if name in merge.rounded else "stored", CPU)
    per_index = math.prod(values.shape[1:-1])  # matrix rows for each index of the weight's first axis

    def rows(start: int, stop: int) -> Any:
        return matrix.rows(start * per_index, stop * per_index, torch.float32).reshape(stop - start, -1).numpy()

    return rows
