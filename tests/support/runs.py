"""Composes configs with Hydra, runs them, and reads what they leave."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml
from safetensors.torch import load_file
from torch import nn

import stagewise

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
TRAIN = [sys.executable, str(ROOT / "train.py")]
ENVIRONMENT = {"PYTHONPATH": str(ROOT / "tests")}


def layer(target, *arguments, **keywords):
    home = "torch.nn" if target[0].isupper() and hasattr(nn, target) else "support.layers"
    return {"_target_": f"{home}.{target}", **({"_args_": list(arguments)} if arguments else {}), **keywords}


def dataset(target, **keywords):
    return {"_target_": f"support.datasets.{target}", **keywords}


def small_model(**replacements):
    """Nine layers, so that every shipped partition fits."""
    layers = {
        "first": layer("Linear", 8, 16),
        "act": layer("Tanh"),
        "block": layer("Linear", 16, 16, _repeat_=5),
        "norm": layer("LayerNorm", 16),
        "head": layer("Linear", 16, 4),
    }
    return {"layers": {**layers, **replacements}}


def small_data(**changes):
    """50 samples in batches of 12: each epoch ends with a batch of 2, fewer than the micro-batches."""
    return {"train": dataset("vectors"), "batch_size": 12, "shuffle": False, **changes}


def write_conf(directory, model=None, data=None):
    """Returns the config directory, in which both options are called `mine`."""
    for group, content in (("model", model or small_model()), ("data", data or small_data())):
        (directory / "conf" / group).mkdir(parents=True, exist_ok=True)
        (directory / "conf" / group / "mine.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return directory / "conf"


BASE = ["model=mine", "data=mine", "optimizer=sgd", "trainer.steps=20", "trainer.microbatches=4", "trainer.threads=1"]


def compose(directory, *overrides, model=None, data=None):
    return stagewise.compose([*BASE, *overrides], write_conf(directory, model, data))


def arguments(directory, *overrides, model=None, data=None):
    """For the command line. The run goes to `directory`/run."""
    conf = write_conf(directory, model, data)
    return ["--config-dir", str(conf), *BASE, f"hydra.run.dir={directory}/run", *overrides]


def metrics(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().split("\n")[:-1]]


def losses(run_dir):
    return [record["loss"] for record in metrics(run_dir) if "loss" in record]


def weights(run_dir):
    files = (Path(run_dir) / "weights").glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def read_json(run_dir, name):
    return json.loads((Path(run_dir) / name).read_text())


def wait_until(condition, seconds=120, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def steps_done(run_dir):
    return len(losses(run_dir)) if (Path(run_dir) / "metrics.jsonl").exists() else 0


def complaints(stderr):
    """Less the one line that every run has under a torch that deprecates RPC."""
    return re.sub(r"warning: torch \S+ deprecates RPC.*\n", "", stderr, count=1)


class Command:
    """A program in the background, whose descendants can be found by a mark in their environment."""

    def __init__(self, words, directory, environment=None):
        self.mark = f"{os.getpid()}-{time.monotonic_ns()}"
        self._files = [directory / f"{self.mark}.{name}" for name in ("out", "err")]
        variables = {**os.environ, **ENVIRONMENT, **(environment or {}), "STAGEWISE_TEST_MARK": self.mark}
        with self._files[0].open("w") as out, self._files[1].open("w") as err:
            self.process = subprocess.Popen(
                [str(word) for word in words],
                cwd=directory,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def out(self):
        return self._files[0].read_text()

    @property
    def err(self):
        return complaints(self._files[1].read_text())

    def __repr__(self):
        return f"<status {self.process.poll()}\n{self.out}\n{self.err}>"

    def finish(self, status=0, seconds=180):
        """`status` None stands for any failure."""
        try:
            code = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running: {self}") from None
        assert code != 0 if status is None else code == status, self
        assert "Traceback (most recent call last)" not in self.err or "torchrun" in str(self.process.args), self
        return self

    def await_steps(self, run_dir, steps):
        wait_until(lambda: steps_done(run_dir) >= steps or self.process.poll() is not None, what=f"step {steps}")
        assert steps_done(run_dir) >= steps, self

    def family(self):
        found = []
        for process in psutil.process_iter():
            try:
                if process.environ().get("STAGEWISE_TEST_MARK") == self.mark:
                    found.append(process)
            except psutil.Error:
                continue
        return found


def gated(directory, model=None, step=8):
    """The model, held in the given step of `small_data` until `directory`/open exists. It learns the same."""
    model = model or small_model()
    call = sum(2 if number % 5 == 0 else 4 for number in range(1, step)) + 1
    return {**model, "layers": {**model["layers"], "gate": layer("Gate", call, str(directory / "open"))}}
