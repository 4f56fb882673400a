"""A run keeps the code that it began with."""

import os
import shutil
import signal

import pytest

from support.hosts import raised
from support.needs import long
from support.oracle import assert_same_run
from support.runs import BIN, TRAIN, arguments, gated, read_json, small_model, wait_until

# The helper is imported late and by a computed name, so no reading of the source finds it.
FILES = {
    "mine/__init__.py": "from .layers import Act\n",
    "mine/layers.py": (
        "import importlib, torch\n\nclass Act(torch.nn.Module):\n    def forward(self, x):\n"
        "        return 1 * importlib.import_module('help' + 'er').act(x)\n"
    ),
    "helper.py": "def act(x):\n    return x.tanh()\n",
}
MODEL = small_model(act={"_target_": "mine.Act"})
SHORT_WAITS = ["timeouts.heartbeat=6", "timeouts.shutdown=10"]  # a killed launcher is known by its silence


def edit(folder):
    (folder / "helper.py").write_text(FILES["helper.py"].replace("tanh", "sigmoid"))
    (folder / "mine" / "layers.py").write_text(FILES["mine/layers.py"].replace("1 *", "22 *"))
    (folder / "mine" / "__init__.py").unlink()


def remove(folder):
    (folder / "helper.py").write_text("half a line (")
    shutil.rmtree(folder / "mine")


def held_run(start, tmp_path, *command, overrides=()):
    (tmp_path / "mine").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    run = start(*command, *arguments(tmp_path, "trainer.checkpoint_every=3", *overrides, model=gated(tmp_path, MODEL)))
    run.await_steps(tmp_path / "run", 7)
    wait_until((tmp_path / "run" / "checkpoints" / "step-00000006").exists)
    return run


@pytest.mark.parametrize("change", [edit, long(remove)])
def test_a_restart_after_an_edit_trains_the_same_model(start, tmp_path, reference, change):
    run = held_run(start, tmp_path, *TRAIN)
    change(tmp_path)
    os.kill(read_json(tmp_path / "run", "workers.json")[0]["pid"], signal.SIGKILL)
    (tmp_path / "open").touch()
    assert run.finish().err.count("helper.py has changed since the run began") == 1
    assert "Starting from step 6" in run.out
    assert_same_run(tmp_path / "run", reference())


@pytest.mark.long
def test_the_code_outlives_the_processes_that_torchrun_starts_again(start, tmp_path, reference):
    torchrun = [BIN / "python", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    run = held_run(start, tmp_path, *torchrun, TRAIN[1], overrides=["topology=torchrun", *SHORT_WAITS])
    edit(tmp_path)
    next(own for own in run.family() if own.ppid() == run.process.pid).kill()
    wait_until(lambda: "Starting from step 6" in run.out or run.process.poll() is not None)
    (tmp_path / "open").touch()
    run.finish()
    assert_same_run(tmp_path / "run", reference())


@pytest.mark.long
def test_the_code_outlives_the_tasks_that_slurm_starts_again(start, tmp_path, reference):
    with raised("slurm") as cluster:
        run = held_run(start, tmp_path, *cluster.on("login", *TRAIN), overrides=["topology=slurm", *SHORT_WAITS])
        edit(tmp_path)
        tasks = [own for own in cluster.processes("slurm_task") if own.environ().get("SLURM_STEP_ID")]
        next(task for task in tasks if task.environ()["SLURM_PROCID"] == "0").kill()
        wait_until(lambda: "Starting from step 6" in run.out or run.process.poll() is not None)
        (tmp_path / "open").touch()
        run.finish()
    assert_same_run(tmp_path / "run", reference())
