"""The table at the end of a sweep."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagewise.report import terminal
from stagewise.report.result import RunResult
from stagewise.storage.files import csv_cell

_COLUMNS = ("job", "overrides", "status", "final_loss", "val_loss", "samples_per_second", "peak_rss_mb", "error")


@dataclass
class SweepJob:
    number: int
    overrides: list[str]
    result: RunResult

    def row(self) -> list[Any]:
        result = self.result
        measured = [result.final_loss, result.val_loss, result.samples_per_second, result.peak_rss_mb]
        return [self.number, " ".join(self.overrides), result.status, *measured, result.error]


def write_sweep(directory: Path, jobs: list[SweepJob]) -> None:
    with (directory / "sweep.csv").open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([_COLUMNS, *(map(csv_cell, job.row()) for job in jobs)])


def show_sweep(jobs: list[SweepJob]) -> None:
    def shown(row: list[Any]) -> list[str]:
        styles = ("", "", "", ".4f", ".4f", ",.1f", ",.0f")
        return ["-" if value is None else format(value, style) for value, style in zip(row, styles, strict=False)]

    header = ("job", "overrides", "status", "final loss", "val loss", "samples/s", "peak MB")
    terminal.say("\n" + terminal.table(header, [shown(job.row()) for job in jobs]))
