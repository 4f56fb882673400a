"""A metric and a callback for tests of what a run records."""

import json

import stagewise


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
