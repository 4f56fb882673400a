"""What the benchmarks share. They run stagewise through train.py, and borrow the tests' helpers."""

import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.hosts import raised
from support.runs import TRAIN, Command, metrics, wait_until

ENVIRONMENT = {"PYTHONPATH": f"{Path(__file__).parent}:{sys.path[0]}"}
TRANSFORMER = ["model.depth=6", "model.width=256", "data.length=128", "data.batch_size=16", "data.val=null"]


def scratch():
    return tempfile.TemporaryDirectory(prefix="stagewise-benchmark-")


def train(directory, *overrides, prefix=(), seconds=3600):
    """Returns the run directory."""
    run_dir = Path(tempfile.mkdtemp(dir=directory))
    Command([*prefix, *TRAIN, *overrides, f"hydra.run.dir={run_dir}"], Path(directory), ENVIRONMENT).finish(0, seconds)
    return run_dir


@contextlib.contextmanager
def cloud(directory, vm_prefix=(), **link):
    """A laptop and a serving VM behind NAT. Gives the prefix and the overrides for `train`."""
    key = f"topology.key_file={directory}/key"
    with raised("nat", **link) as hosts:
        server = Command(hosts.on("vm", *vm_prefix, *TRAIN, "action=serve", key), Path(directory), ENVIRONMENT)
        wait_until(lambda: "topology=cloud" in server.out)
        yield hosts.on("laptop"), ["topology=cloud", "topology.hosts=[10.99.0.2]", key]


def step_seconds(run_dir, warm_up=2):
    """The mean, so that nothing slow is left out."""
    return statistics.mean([record["seconds"] for record in metrics(run_dir) if "seconds" in record][warm_up:])


def spread(values, style=".2f"):
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"
