"""A local run either trains or says what is wrong."""

import os
import signal
import sys

import psutil
import pytest

import stagewise
from stagewise import StagewiseError

from support.background import Background
from support.runs import TRAIN, arguments, compose, gated, layer, losses, read_json, small_model, wait_until

BACKENDS = ["rpc", "gloo", "grpc"]


def failure(tmp_path, trap, *overrides):
    config = compose(tmp_path, "partition.cuts=[block.0]", *overrides, model=small_model(norm=trap))
    with pytest.raises(StagewiseError) as caught:
        stagewise.train(config, tmp_path / "run")
    summary = read_json(tmp_path / "run", "summary.json")
    assert (summary["status"], summary["error"], summary["restarts"]) == ("failed", str(caught.value), 0)
    assert not any(psutil.pid_exists(worker["pid"]) for worker in read_json(tmp_path / "run", "workers.json"))
    return str(caught.value)


def test_an_exception_names_the_worker_layer_shapes_and_own_frames(tmp_path):
    message = failure(tmp_path, layer("Trap", "raise", 6))
    assert message.startswith("worker 1: layer 'norm' failed on input float32[3, 16]")
    assert "support/layers.py" in message and message.endswith("ValueError: the trap has sprung")
    assert "site-packages" not in message and "stagewise/runtime" not in message


@pytest.mark.parametrize(
    ("trap", "overrides", "words"),
    [
        (layer("Trap", "nan", 9), [], ["nan at step 3", "optimizer.lr"]),
        (layer("Trap", "allocate"), [], ["out of memory", "partition.stages"]),
        (layer("Trap", "crash"), ["trainer.max_restarts=0"], ["worker 1 crashed", "layers.py"]),
        (layer("Trap", "object"), ["partition.cuts=[head]"], ["output of norm", "object"]),
        (layer("Trap", "sleep", 2, 600), ["timeouts.step=5"], ["timeouts.step", "worker 1 is still busy", "layers.py"]),
        (layer("Linear", 3, 3), [], ["layer 'norm'", "float32[3, 16]", "shapes cannot be multiplied"]),
        (layer("Identity"), ["model.loss._target_=torch.nn.MSELoss"], ["model.loss", "float32[3, 4]", "int64[3]"]),
    ],
    ids=["nan", "memory", "crash", "object", "hang", "shapes", "loss"],
)
def test_failures_are_explained(tmp_path, trap, overrides, words):
    message = failure(tmp_path, trap, *overrides)
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("number", "words"),
    [(signal.SIGKILL, "worker 1 was killed"), (signal.SIGSTOP, "worker 1 froze.*timeouts.heartbeat")],
)
def test_a_dead_or_frozen_worker_is_named(tmp_path, backend, number, words):
    overrides = [f"backend={backend}", "partition.stages=3", "trainer.max_restarts=0", "timeouts.heartbeat=2"]
    run = Background(compose(tmp_path, *overrides, model=gated(tmp_path)), tmp_path / "run").await_steps(7)
    run.signal(1, number)
    with pytest.raises(StagewiseError, match=words):
        run.result()
    assert not any(map(psutil.pid_exists, run.pids))


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_slow_step_is_not_a_dead_worker_even_if_it_holds_the_gil(tmp_path, backend):
    model = small_model(act=layer("Trap", "hold_the_gil", 6, 3), norm=layer("Trap", "hold_the_gil", 2, 3))
    config = compose(tmp_path, f"backend={backend}", "timeouts.heartbeat=1", "partition.cuts=[block.2]", model=model)
    assert stagewise.train(config, tmp_path / "run").restarts == 0


@pytest.mark.long
def test_a_step_of_70_seconds_needs_no_setting(tmp_path):
    model = small_model(norm=layer("Trap", "sleep", 1, 70))
    result = stagewise.train(
        compose(tmp_path, "partition.cuts=[norm]", "trainer.steps=2", model=model), tmp_path / "run"
    )
    assert (result.steps, result.restarts) == (2, 0)


def test_a_worker_that_will_not_exit_is_killed(tmp_path, capfd):
    config = compose(tmp_path, "timeouts.shutdown=1", "partition.cuts=[norm]", model=small_model(norm=layer("Clinger")))
    assert stagewise.train(config, tmp_path / "run").status == "completed"
    assert "timeouts.shutdown" in capfd.readouterr().err
    assert not any(psutil.pid_exists(worker["pid"]) for worker in read_json(tmp_path / "run", "workers.json"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_local_runs_listen_on_loopback_only_and_share_nothing(tmp_path, monkeypatch, backend):
    monkeypatch.chdir(tmp_path)
    config = compose(tmp_path, f"backend={backend}", model=gated(tmp_path))
    runs = [Background(config, None) for _ in range(2)]
    try:
        wait_until(lambda: len(list(tmp_path.glob("outputs/*/*/workers.json"))) == 2)
        directories = [file.parent for file in tmp_path.glob("outputs/*/*/workers.json")]
        pids = [worker["pid"] for directory in directories for worker in read_json(directory, "workers.json")]
        sockets = [each for pid in pids for each in psutil.Process(pid).net_connections()]
    finally:
        (tmp_path / "open").touch()
    listening = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening == (set() if backend == "grpc" else {"127.0.0.1"})
    assert losses(runs[0].result().run_dir) == losses(runs[1].result().run_dir)


@pytest.mark.long
@pytest.mark.cold_start
def test_killing_the_launcher_leaves_no_process(tmp_path, start):
    run = start(*TRAIN, *arguments(tmp_path, "data.num_workers=1", model=gated(tmp_path)))
    run.await_steps(tmp_path / "run", 7)
    psutil.Process(read_json(tmp_path / "run", "workers.json")[1]["pid"]).suspend()
    assert len(run.family()) >= 5
    run.process.kill()
    wait_until(lambda: not run.family(), 20)


@pytest.mark.long
def test_a_second_ctrl_c_stops_at_once(tmp_path, start):
    run = start(*TRAIN, *arguments(tmp_path, model=gated(tmp_path)))
    run.await_steps(tmp_path / "run", 7)
    run.process.send_signal(signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in run.out)
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    assert read_json(tmp_path / "run", "summary.json")["status"] == "interrupted"


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a signal be aimed at another process's thread")
def test_a_signal_that_does_not_wake_the_main_thread_is_still_heard(tmp_path, start):
    run = start(*TRAIN, *arguments(tmp_path, model=gated(tmp_path)))
    run.await_steps(tmp_path / "run", 7)
    run.process.send_signal(signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in run.out)
    launcher = psutil.Process(run.process.pid)
    wait_until(lambda: launcher.status() == psutil.STATUS_SLEEPING)  # the gate holds the step, so nothing wakes it
    os.kill(max(thread.id for thread in launcher.threads()), signal.SIGINT)
    run.finish(130, seconds=40)
