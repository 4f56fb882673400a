"""The interface of a callback."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Run:
    """What a callback knows of the run, and its ways to stop it and to tell the user."""

    directory: Path
    config: dict[str, Any]
    step: int  # the last finished step
    stop_reason: str | None = None
    note: Callable[[str], None] = print  # shows a line on the terminal, where a worker's own output does not go
    warn: Callable[[str], None] = print

    def stop(self, reason: str = "a callback asked for it") -> None:
        """End the run after the current step. The run is evaluated and saved, and counts as completed."""
        self.stop_reason = self.stop_reason or reason


class Callback:
    """The base of a user's callback. It runs on worker 0, between steps; define only the methods that you need."""

    def on_start(self, run: Run) -> None:
        """Handle the start, or a restart, where `run.step` is the checkpoint's and later steps will come again."""

    def on_step(self, run: Run, record: dict[str, Any]) -> None:
        """Handle a finished step. `record` is its line of metrics.jsonl; numbers that you add are written too."""

    def on_evaluation(self, run: Run, record: dict[str, Any]) -> None:
        """Handle an evaluation. `record` is its line of metrics.jsonl; numbers that you add are written too."""

    def on_samples(self, run: Run, samples: list[dict[str, Any]]) -> None:
        """Handle a chat model's answers to held-out prompts. `samples` are their lines of samples.jsonl."""

    def on_checkpoint(self, run: Run, path: Path) -> None:
        """Handle a checkpoint that has been written completely to `path`."""

    def on_end(self, run: Run, status: str) -> None:
        """Handle the end, if worker 0 is still alive. This comes last; `status` is completed, interrupted or failed."""

    def state_dict(self) -> dict[str, Any]:
        """Return the callback's state as plain values, which each checkpoint keeps."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the callback's state when the run resumes from a checkpoint. This is called before `on_start`."""
