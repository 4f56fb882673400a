"""Workers that start by exec, as on macOS."""

import signal

import pytest

from support.oracle import assert_same_run
from support.runs import TRAIN, arguments, gated, read_json, wait_until

pytestmark = pytest.mark.long
BY_EXEC = {"STAGEWISE_START": "exec"}


def test_they_train_and_are_restarted(tmp_path, start, reference):
    run = start(*TRAIN, *arguments(tmp_path, "trainer.checkpoint_every=3", model=gated(tmp_path)), environment=BY_EXEC)
    run.await_steps(tmp_path / "run", 7)
    pid = read_json(tmp_path / "run", "workers.json")[1]["pid"]
    worker = next(own for own in run.family() if own.pid == pid)
    assert "import work as" in " ".join(worker.cmdline())
    worker.kill()
    (tmp_path / "open").touch()
    assert "worker 1 was killed" in run.finish().err
    assert_same_run(tmp_path / "run", reference())


def test_even_a_stopped_one_dies_with_its_launcher(tmp_path, start):
    run = start(*TRAIN, *arguments(tmp_path, "partition=single", model=gated(tmp_path)), environment=BY_EXEC)
    run.await_steps(tmp_path / "run", 7)
    pid = read_json(tmp_path / "run", "workers.json")[0]["pid"]
    next(own for own in run.family() if own.pid == pid).send_signal(signal.SIGSTOP)
    run.process.kill()
    wait_until(lambda: not run.family(), 20, "the worker to be killed")
