"""How a run ended, as `summary.json` holds it."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagewise.storage.files import write_json
from stagewise.storage.run_directory import SUMMARY

FORMAT = 1
SCORED = "scored"  # in an evaluation's record: its `data`, `part`, `samples`, `tokens` and `weights`


@dataclass
class RunResult:
    """How a run ended. `stagewise.train` returns it, and summary.json holds it."""

    run_dir: Path
    status: str  # completed, failed or interrupted; with Slurm also submitted, or written (a dry run)
    error: str | None = None
    steps: int = 0
    final_loss: float | None = None
    val_loss: float | None = None
    val_accuracy: float | None = None
    samples_per_second: float | None = None
    restarts: int = 0
    workers: list[dict[str, Any]] = field(default_factory=list)
    verdict: str | None = None  # what held it back, in plain words
    suggestion: list[str] = field(default_factory=list)  # overrides that may make it faster
    resumed_from: str | None = None
    signal: str | None = None  # that interrupted it
    host_lost: bool = False  # it failed for want of a host, and starting its hosts again may cure that
    elsewhere: bool = False  # this process was not worker 0, whose host has the results
    caveats: list[str] = field(default_factory=list)  # each a reason why it may differ from plain PyTorch
    last_evaluation: dict[str, Any] | None = None  # its line of metrics.jsonl
    best_evaluation: dict[str, Any] | None = None  # by trainer.monitor
    tokens_per_second: float | None = None  # for a language model with a tokenizer
    monitor: str | None = None  # which number decides the best step, and how, as "max val_f1"
    model: dict[str, Any] | None = None  # its name, revision and digest, and those of the files that it started from
    data: dict[str, Any] | None = None  # for each split that was read: its name, part, samples and digest

    @property
    def ok(self) -> bool:
        return self.status not in ("failed", "interrupted")

    @property
    def evaluation(self) -> dict[str, Any]:
        """The best step's evaluation, or else the last. It is empty if there was none."""
        return self.best_evaluation or self.last_evaluation or {}

    @property
    def objective(self) -> float:
        """What a sweeper minimises: the monitored number at its best, else the last training loss.

        A number whose highest is the best is negated.
        """
        mode, _, key = (self.monitor or "min val_loss").partition(" ")
        loss = self.final_loss if self.val_loss is None else self.val_loss
        if key in self.evaluation:
            loss = self.evaluation[key] * (-1 if mode == "max" else 1)
        return float("inf") if loss is None or not self.ok else loss

    @property
    def peak_rss_mb(self) -> float | None:
        return max((worker["peak_rss_mb"] for worker in self.workers), default=None)

    @property
    def idle_share(self) -> float | None:
        return 1 - statistics.mean(worker["busy_fraction"] for worker in self.workers) if self.workers else None

    def write(self) -> None:
        fields = {key: value for key, value in dataclasses.asdict(self).items() if key not in ("run_dir", "elsewhere")}
        write_json(self.run_dir / SUMMARY, {"format": FORMAT, **fields})

    @classmethod
    def read(cls, run_dir: Path) -> "RunResult | None":
        try:
            stored = json.loads((run_dir / SUMMARY).read_bytes())
        except (OSError, ValueError):
            return None
        return cls(run_dir, **{item.name: stored[item.name] for item in dataclasses.fields(cls) if item.name in stored})
