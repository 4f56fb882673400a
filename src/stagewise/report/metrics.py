"""metrics.jsonl."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"


def read_metrics(run_dir: Path) -> Iterator[dict[str, Any]]:
    return (record for record, _ in _records(run_dir / METRICS))


def _records(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each record and where it ends, up to a line that a crash cut short."""
    end = 0
    with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as stream:
        for line in stream:
            end += len(line)
            if line.endswith(b"\n"):
                yield json.loads(line), end


class MetricsFile:
    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / METRICS
        self._stream = self._path.open("ab", buffering=0)

    def add(self, record: dict[str, Any]) -> None:
        self._stream.write(json.dumps(record).encode() + b"\n")

    def rewind(self, step: int, evaluated: bool) -> None:
        """Forgets what came after the checkpoint of `step`, since it will happen again."""
        keep = 0
        for record, end in _records(self._path):
            if record["step"] > step or (record["step"] == step and "val_loss" in record and not evaluated):
                break
            keep = end
        self._stream.truncate(keep)

    def sync(self) -> None:
        os.fsync(self._stream.fileno())

    def close(self) -> None:
        self._stream.close()


def totals(run_dir: Path) -> dict[str, Any]:
    """The fields of a summary that follow from the metrics. Throughput leaves out the first step, which warms up."""
    found: dict[str, Any] = {}
    samples, seconds, steps = 0, 0.0, 0
    for record in read_metrics(run_dir):
        if "loss" in record:
            steps += 1
            if steps == 2:
                samples, seconds = 0, 0.0
            samples, seconds = samples + record["samples"], seconds + record["seconds"]
            found.update(steps=record["step"], final_loss=record["loss"])
        else:
            found.update(val_loss=record["val_loss"], val_accuracy=record.get("val_accuracy"))
    return {**found, "samples_per_second": round(samples / seconds, 2) if seconds else None}
