"""Callbacks as users would write them."""

import json
import os
import signal
from pathlib import Path

import stagewise


class Tracker(stagewise.Callback):
    def __init__(self, log):
        self.log, self.events = Path(log), []

    def on_start(self, run):
        self.events.append(f"start {run.step}")

    def on_step(self, run, record):
        self.events.append(f"step {run.step}")
        record["doubled"] = 2 * record["loss"]

    def on_evaluation(self, run, record):
        self.events.append(f"evaluation {record['step']}")

    def on_checkpoint(self, run, path):
        assert (path / "manifest.json").exists()
        self.events.append(f"checkpoint {path.name}")

    def on_end(self, run, status):
        self.events.append(f"end {status}" + " with weights" * (run.directory / "weights").exists())
        self.log.write_text(json.dumps(self.events))


class Misspelt:
    def on_steps(self, run, record):
        pass


class Faulty:
    def __init__(self, how):
        self.how = how

    def on_step(self, run, record):
        record["mood"] = "fine" if self.how == "text" else 1 / 0


class DyingOnce:
    def on_step(self, run, record):
        if run.step == 3 and not (mark := run.directory / "died").exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


class Deleting:
    def __init__(self, file):
        self.file = Path(file)

    def on_step(self, run, record):
        if run.step == 2:
            self.file.unlink()
