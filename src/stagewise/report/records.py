"""Writes and reads the files that have a JSON record on each line: metrics.jsonl and samples.jsonl."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def read_records(path: Path, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each record and where it ends, up to a line that is still being written or that a crash cut short."""
    end = start
    with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as stream:
        stream.seek(start)
        for line in stream:
            if not line.endswith(b"\n"):
                return
            end += len(line)
            yield json.loads(line), end


class RecordFile:
    """Appends the records of steps and evaluations to a file, and takes back those that a restart will repeat."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stream = path.open("ab", buffering=0)
        self._unwritten = b""  # what a full disk has not taken

    def add(self, record: dict[str, Any]) -> None:
        self._unwritten += json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        self._flush()

    def _flush(self) -> None:
        """Write all that is pending. A full disk may have taken half a line, and no checkpoint may lack steps."""
        while self._unwritten:
            self._unwritten = self._unwritten[self._stream.write(self._unwritten) :]

    def rewind(self, step: int, evaluated: bool) -> None:
        """Forget what came after the checkpoint of `step`, since it will happen again."""
        keep = 0
        for record, end in read_records(self._path):
            if record["step"] > step or (record["step"] == step and "loss" not in record and not evaluated):
                break
            keep = end
        self._stream.truncate(keep)

    def sync(self) -> None:
        self._flush()
        os.fsync(self._stream.fileno())

    def close(self) -> None:
        self._stream.close()
