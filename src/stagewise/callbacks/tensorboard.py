"""Writes the metrics and the samples for TensorBoard."""

import json
import textwrap
from pathlib import Path
from typing import Any

from stagewise.callbacks.base import Callback, Run
from stagewise.errors import StagewiseError
from stagewise.storage.run_directory import TENSORBOARD


class TensorBoard(Callback):
    def __init__(self, directory: str | None = None) -> None:
        self._directory = directory

    def on_start(self, run: Run) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise StagewiseError(
                "TensorBoard is not installed. Run `pip install tensorboard`, or install stagewise with [tensorboard]."
            ) from None
        directory = Path(str(self._directory)).expanduser() if self._directory else run.directory / TENSORBOARD
        # Steps that a restart repeats replace those that were logged after the checkpoint.
        self._writer = SummaryWriter(str(directory), purge_step=run.step + 1, flush_secs=10)

    def on_step(self, run: Run, record: dict[str, Any]) -> None:
        self._add({**record, "samples_per_second": record["samples"] / max(record["seconds"], 1e-9)})

    def on_evaluation(self, run: Run, record: dict[str, Any]) -> None:
        self._add(record)

    def on_samples(self, run: Run, samples: list[dict[str, Any]]) -> None:
        text = json.dumps(samples, ensure_ascii=False, indent=1)
        self._writer.add_text("samples", textwrap.indent(text, "    "), run.step)  # a block of code is not rendered

    def _add(self, record: dict[str, Any]) -> None:
        for key in record.keys() - {"step", "samples", "seconds"}:
            self._writer.add_scalar(key, float(record[key]), record["step"])

    def state_dict(self) -> dict[str, Any]:
        self._writer.flush()  # so that no kill loses a step that the checkpoint holds
        return {}

    def on_end(self, run: Run, status: str) -> None:
        self._writer.close()
