"""Metrics and callbacks for tests of what a run records."""

import json
from pathlib import Path

import stagewise
from stagewise.generation.passes import GenerationPasses
from stagewise.training import samples

from support.runs import wait_until


class Undefined:
    def update(self, output, target):
        pass

    def compute(self):
        return float("nan")

    def reset(self):
        pass


class BreakingGeneration(Undefined):
    """From the first evaluation on, the last stage fails to generate."""

    def update(self, output, target):
        GenerationPasses._choose = lambda *_: 1 / 0


class Hurrying(stagewise.Callback):
    """Allows samples no free time, and stops the run at step 2."""

    def on_step(self, run, record):
        samples._FREE_SECONDS = 0.0
        if run.step == 2:
            run.stop()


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
