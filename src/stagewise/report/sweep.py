"""The table at the end of a sweep, and its winner."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagewise.errors import shown_path
from stagewise.report import terminal
from stagewise.report.scored import shown_data, shown_weights
from stagewise.storage.files import csv_cell
from stagewise.storage.result import SCORED, RunResult
from stagewise.storage.run_directory import ADAPTER, BEST_WEIGHTS, FINAL_WEIGHTS, SWEEP_TABLE

_COLUMNS = ("job", "overrides", "status", "final_loss", "val_loss", "samples_per_second", "peak_rss_mb", "error")
_OF_THE_SCORE = ("data", "part", "samples", "tokens", "weights")
_TIE = 1e-6  # cuts and backends change a loss by less


@dataclass
class SweepJob:
    number: int
    overrides: list[str]
    result: RunResult

    @property
    def scores(self) -> dict[str, float]:
        """The metrics of the job's best step."""
        return {key: value for key, value in self.result.evaluation.items() if key not in ("step", SCORED)}

    @property
    def best_step(self) -> int | None:
        return self.result.evaluation.get("step") if self.result.steps else None

    @property
    def scored(self) -> dict[str, Any]:
        return self.result.evaluation.get(SCORED, {})

    @property
    def weights(self) -> str | None:
        """The folder with the weights that gave `scores`."""
        if not self.result.steps:
            return shown_weights(self.scored) if self.scored else None
        folders = (self.result.run_dir / name for name in (BEST_WEIGHTS, ADAPTER, FINAL_WEIGHTS))
        return next((shown_path(folder) for folder in folders if folder.is_dir()), None)


class Ranking:
    """Orders the completed jobs by the monitored number, where their numbers can be compared."""

    def __init__(self, jobs: list[SweepJob]) -> None:
        self.metrics = list(dict.fromkeys(name for job in jobs for name in job.scores))
        done = [job for job in jobs if job.result.status == "completed" and job.result.objective < float("inf")]
        self._scored = [job for job in done if job.scores] or done
        self._measures = {self._measure(job) for job in self._scored}
        has_one_set = len({_what_was_scored(job) for job in self._scored}) <= 1
        ordered = sorted(self._scored, key=lambda job: job.result.objective)
        self.ordered = ordered if has_one_set and len(self._measures) == 1 else []
        self.ranks = {
            job.number: 1 + sum(other.result.objective < job.result.objective - _TIE for other in self.ordered)
            for job in self.ordered
        }

    @staticmethod
    def _measure(job: SweepJob) -> tuple[str, str]:
        mode, _, key = (job.result.monitor or "").partition(" ")
        return (mode, key) if key in job.scores else ("min", "val_loss" if job.scores else "final loss")

    @property
    def verdict(self) -> str | None:
        if len(self._scored) < 2:
            return None
        if not self.ordered:
            why = "were scored on different data" if len(self._measures) == 1 else "monitor different numbers"
            return f"The jobs {why}, so they are not ranked."
        winner, ((mode, key),) = self.ordered[0], self._measures
        tied = [str(job.number) for job in self.ordered if self.ranks[job.number] == 1]
        who = f"Jobs {', '.join(tied)} share" if tied[1:] else f"Job {winner.number} has"
        value = winner.scores.get(key, winner.result.final_loss)
        step = f", at step {winner.best_step}" if winner.best_step and not tied[1:] else ""
        data = f", on {shown_data(winner.scored)}" if winner.scored else ""
        return (
            f"{who} the {'highest' if mode == 'max' else 'lowest'} {key}, {value:.4f}{step}{data}. "
            f"Job {winner.number} is in {shown_path(winner.result.run_dir)}, and its weights are {winner.weights}"
        )


def _what_was_scored(job: SweepJob) -> tuple[object, ...]:
    """Return what decides a score's samples. Their count does not, as it varies with the length and the tokenizer."""
    is_drawn = job.scored.get("part") == "held out"
    drawn_by = [word for word in job.overrides if is_drawn and word.startswith(("seed=", "data.val_fraction="))]
    return job.scored.get("data"), job.scored.get("part"), *drawn_by


def shared_overrides(jobs: list[SweepJob]) -> list[str]:
    return [word for word in jobs[0].overrides if all(word in job.overrides for job in jobs)] if jobs[1:] else []


def write_sweep(directory: Path, jobs: list[SweepJob]) -> None:
    ranking = Ranking(jobs)
    header = [*_COLUMNS, "rank", "best_step", *(f"best_{name}" for name in ranking.metrics), *_OF_THE_SCORE, "folder"]

    def row(job: SweepJob) -> list[Any]:
        result, scored = job.result, job.scored | {"weights": job.weights}
        return [
            *(job.number, " ".join(job.overrides), result.status, result.final_loss, result.val_loss),
            *(result.samples_per_second, result.peak_rss_mb, result.error, ranking.ranks.get(job.number)),
            *(job.best_step, *map(job.scores.get, ranking.metrics), *map(scored.get, _OF_THE_SCORE), result.run_dir),
        ]

    with (directory / SWEEP_TABLE).open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *(map(csv_cell, row(job)) for job in jobs)])


def show_sweep(jobs: list[SweepJob]) -> None:
    shared, ranking = shared_overrides(jobs), Ranking(jobs)

    sets = {shown_data(job.scored) for job in jobs if job.scored}

    def shown(value: object, style: str = "") -> str:
        return "-" if value is None else format(value, style)

    def row(job: SweepJob) -> dict[str, str]:
        result = job.result
        return {
            "job": str(job.number),
            "overrides": " ".join(word for word in job.overrides if word not in shared),
            "status": result.status,
            "rank": shown(ranking.ranks.get(job.number)),
            "final loss": shown(result.final_loss, ".4f"),
            "best step": shown(job.best_step),
            **{name: shown(job.scores.get(name), ".4f") for name in ranking.metrics},
            "scored on": shown_data(job.scored) if job.scored and len(sets) > 1 else "-",
            "samples/s": shown(result.samples_per_second, ",.1f"),
            "peak MB": shown(result.peak_rss_mb, ",.0f"),
        }

    rows = [row(job) for job in jobs]
    header = [name for name in rows[0] if any(cells[name] != "-" for cells in rows)] if rows else []
    terminal.say("\n" + terminal.table(header, [[cells[name] for name in header] for cells in rows]))
    if verdict := ranking.verdict:
        terminal.say(verdict)
