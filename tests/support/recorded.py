"""A metric and a callback for tests of what a run records."""

import json
from pathlib import Path

import stagewise

from support.runs import wait_until


class Undefined:
    def update(self, output, target):
        pass

    def compute(self):
        return float("nan")

    def reset(self):
        pass


class KeepingSamples(stagewise.Callback):
    def on_samples(self, run, samples):
        with (run.directory / "seen.jsonl").open("a") as file:
            print(json.dumps([run.step, samples]), file=file)
        samples[0]["text"] = "changed"


class HoldingAfterSamples(stagewise.Callback):
    def __init__(self, step, gate):
        self.step, self.gate = step, Path(gate)

    def on_samples(self, run, samples):
        if run.step == self.step:
            (run.directory / "held").touch()
            wait_until(self.gate.exists)
