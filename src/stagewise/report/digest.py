"""Sums up metrics.jsonl and samples.jsonl, for the summary and the page."""

from collections import deque
from pathlib import Path
from typing import Any

from stagewise.report.records import read_records
from stagewise.report.samples import Sample
from stagewise.storage.result import SCORED
from stagewise.storage.run_directory import GROUP_RATE, METRICS, SAMPLES

_MOST_POINTS, _MOST_CURVES, _MOST_ROUNDS = 600, 48, 20
_NOT_DRAWN = {"step", "lr", "samples", "tokens", "seconds", "loss_scale", "skipped", SCORED}


def _drawn_numbers(record: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in record.items() if not (name in _NOT_DRAWN or name.startswith(GROUP_RATE))}


def further_numbers(record: dict[str, Any]) -> dict[str, float]:
    """Return the numbers that the objective, the loss, the metrics and the callbacks have added to a record."""
    numbers = _drawn_numbers(record)
    return {name: value for name, value in numbers.items() if name not in ("loss", "val_loss", "val_accuracy")}


class Curve:
    """A series of any length as at most `_MOST_POINTS` points, each for as many values as the one before."""

    def __init__(self) -> None:
        self._bins: list[list[float]] = []  # count, sum of steps, sum of values, lowest, highest
        self._width = 1

    def add(self, step: int, value: float) -> None:
        if self._bins and (last := self._bins[-1])[0] < self._width:
            last[:] = last[0] + 1, last[1] + step, last[2] + value, min(last[3], value), max(last[4], value)
            return
        if len(self._bins) == _MOST_POINTS:
            self._width *= 2
            self._bins = [
                [a[0] + b[0], a[1] + b[1], a[2] + b[2], min(a[3], b[3]), max(a[4], b[4])]
                for a, b in zip(self._bins[::2], self._bins[1::2], strict=True)
            ]
        self._bins.append([1, step, value, value, value])

    @property
    def points(self) -> list[tuple[float, float, float, float]]:
        """Each point's mean step, and its mean, lowest and highest value."""
        return [(steps / count, total / count, low, high) for count, steps, total, low, high in self._bins]


class Digest:
    """What a run has recorded, in a size that does not grow with the run. `read_on` takes in what has been added."""

    def __init__(self, run_dir: Path) -> None:
        self.curves: dict[str, Curve] = {}
        self.further: dict[str, float] = {}  # the last of each
        self.first_samples: list[Sample] = []
        self.later_samples: deque[list[Sample]] = deque(maxlen=_MOST_ROUNDS)  # a list for each evaluation
        self._run_dir, self._totals = run_dir, dict[str, Any]()
        self._metrics_end = self._samples_end = self._steps = self._samples = self._tokens = 0
        self._seconds = 0.0

    def read_on(self) -> "Digest":
        for record, end in read_records(self._run_dir / METRICS, self._metrics_end):
            self._add(record)
            self._metrics_end = end
        for sample, end in read_records(self._run_dir / SAMPLES, self._samples_end):
            newest = self.later_samples[-1] if self.later_samples else self.first_samples
            if newest and newest[0]["step"] != sample["step"]:
                self.later_samples.append(newest := [])
            newest.append(sample)
            self._samples_end = end
        return self

    def _add(self, record: dict[str, Any]) -> None:
        self.further |= further_numbers(record)
        for name, value in _drawn_numbers(record).items():
            if name not in self.curves and (len(self.curves) < _MOST_CURVES or name in ("loss", "val_loss")):
                self.curves[name] = Curve()
            if name in self.curves:
                self.curves[name].add(record["step"], value)
        if "loss" not in record:
            self._totals.update(val_loss=record["val_loss"], val_accuracy=record.get("val_accuracy"))
            self._totals["last_evaluation"] = record
            return
        self._steps += 1
        if self._steps == 2:
            self._samples, self._tokens, self._seconds = 0, 0, 0.0
        self._samples += record["samples"]
        self._tokens += record.get("tokens", 0)
        self._seconds += record["seconds"]
        self._totals.update(steps=record["step"], final_loss=record["loss"])

    @property
    def totals(self) -> dict[str, Any]:
        """The fields of a summary. Throughput leaves out the first step."""
        seconds = self._seconds
        return self._totals | {
            "samples_per_second": round(self._samples / seconds, 2) if seconds else None,
            "tokens_per_second": round(self._tokens / seconds, 1) if seconds and self._tokens else None,
        }
