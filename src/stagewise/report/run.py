"""Everything that one run tells its user, on the terminal and in its directory."""

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any

from stagewise.errors import counted
from stagewise.report import terminal
from stagewise.report.metrics import MetricsFile, totals
from stagewise.report.result import SUMMARY, RunResult
from stagewise.storage.files import write_json


class RunReport:
    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self._logs = run_dir / "logs"
        self._logs.mkdir(parents=True, exist_ok=True)
        (run_dir / SUMMARY).unlink(missing_ok=True)
        self.metrics = MetricsFile(run_dir)
        self._progress: terminal.ProgressView | None = None

    def note(self, text: str) -> None:
        terminal.say(text)
        self.record(text)

    def warn(self, text: str) -> None:
        terminal.warn(text)
        self.record(f"warning: {text}")

    def record(self, text: str) -> None:
        """For logs/run.log alone."""
        self._append("run.log", f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode(errors="replace"))

    def worker_output(self, rank: int, output: bytes) -> None:
        self._append(f"worker-{rank}.log", output)

    def _append(self, name: str, content: bytes) -> None:
        with (
            contextlib.suppress(OSError),
            (self._logs / name).open("ab") as stream,
        ):  # a full disk is reported elsewhere
            stream.write(content)

    def workers_joined(self, workers: list[dict[str, Any]]) -> None:
        write_json(self.run_dir / "workers.json", workers)

    def training_began(self, total_steps: int | None) -> None:
        self._progress = self._progress or terminal.ProgressView(total_steps)

    def step(self, event: dict[str, Any]) -> None:
        self.metrics.add({key: event[key] for key in ("step", "loss", "lr", "samples", "seconds")})
        if self._progress:
            self._progress.step(event["step"], event["loss"], event["samples"], event["seconds"])

    def evaluation(self, event: dict[str, Any]) -> None:
        self.metrics.add({key: event[key] for key in ("step", "val_loss", "val_accuracy") if key in event})
        accuracy = f"  val_accuracy {event['val_accuracy']:.2%}" if "val_accuracy" in event else ""
        self.note(f"step {event['step']}  val_loss {event['val_loss']:.4f}{accuracy}")

    def finish(self, result: RunResult, resume_command: str | None) -> RunResult:
        if self._progress:
            self._progress.close()
        self.metrics.close()
        result = dataclasses.replace(result, **totals(self.run_dir))
        try:
            result.write()
        except OSError as error:
            terminal.warn(f"{self.run_dir / SUMMARY} cannot be written: {error.strerror}.")
        if result.status == "failed":
            terminal.complain(result.error)
            self.record(f"error: {result.error}")
        elif result.status == "interrupted":
            self.note(f"Interrupted by {result.signal} after {counted(result.steps, 'step')}.")
        elif result.samples_per_second:
            self.note(
                f"Completed {counted(result.steps, 'step')} at {result.samples_per_second:,.1f} samples/s; "
                f"final loss {result.final_loss:.4f}. Results are in {shown_path(self.run_dir)}"
            )
        else:
            self.note(f"Completed. Results are in {shown_path(self.run_dir)}")
        if resume_command:
            self.note(f"To go on from the last checkpoint:\n  {resume_command}")
        return result


def shown_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
