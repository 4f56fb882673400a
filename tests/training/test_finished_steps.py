"""No error or closed terminal throws away steps that are good, and callbacks hear of every end."""

import os
import pty
import shlex
import signal
import sys

import pytest
import torch

import stagewise
from stagewise import StagewiseError

from support.background import Background
from support.needs import long, need
from support.runs import (
    TRAIN,
    arguments,
    compose,
    dataset,
    gated,
    layer,
    metrics,
    read_json,
    small_data,
    small_model,
    wait_until,
    weights,
)

SETTINGS = ["trainer.steps=6", "trainer.eval_every=3", "optimizer=adamw"]


def own(target, **keywords):
    return {"_target_": f"support.setbacks.{target}", **keywords}


def callback(name, target, *values):
    return f"+callbacks.{name}={{_target_:support.setbacks.{target},_args_:{[str(value) for value in values]}}}"


def checkpoints(run_dir):
    return sorted(int(path.name.removeprefix("step-")) for path in run_dir.glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("where", "overrides", "step", "words"),
    [
        ("act", [], 3, "worker 0: layer 'act' failed"),
        long("norm", ["partition.cuts=[block.1,norm,head]", "backend=gloo"], 3, "worker 2: layer 'norm' failed"),
        long("norm", ["partition.cuts=[norm,head]", "partition.placement=[0,1,0]", "backend=grpc"], 3, "worker 1: "),
        long("act", ["partition.replicas=2", "trainer.microbatches=12"], 3, "layer 'act' failed"),
        long("val", [], 3, "data.val failed"),
        ("train", [], 4, "data.train failed"),
        ("on_step", [], 3, "on_step failed"),
        long("on_evaluation", [], 3, "on_evaluation failed"),
        long("state_dict", [], 3, "state_dict failed"),
    ],
)
def test_good_weights_are_saved_before_an_error_ends_the_run(tmp_path, where, overrides, step, words):
    (trap := tmp_path / "trap").touch()
    model = small_model(**({where: own("FailsInEvaluation", file=str(trap))} if where in ("act", "norm") else {}))
    data = small_data(
        **{name: own("FailingData", file=str(trap), at=49 if name == where else None) for name in ("train", "val")}
    )
    callbacks = [callback("failing", "FailingCallback", trap, where), callback("ending", "Ending", tmp_path / "ends")]

    def train(name, *more):
        config = compose(tmp_path, *SETTINGS, *overrides, *callbacks, *more, model=model, data=data)
        return stagewise.train(config, tmp_path / name).run_dir

    with pytest.raises(StagewiseError, match=f"(?s){words}.*the trap has sprung"):
        train("run")
    run = tmp_path / "run"
    assert checkpoints(run)[-1] == step == read_json(run, "summary.json")["steps"]
    assert (tmp_path / "ends").read_text() == "failed in MainThread\n"
    trap.unlink()
    train("run", f"trainer.resume={run}")
    whole = train("whole")
    torch.testing.assert_close(weights(run), weights(whole))
    for key in ("step", "val_loss", *(["evaluations"] if where != "state_dict" else [])):
        assert [line.get(key) for line in metrics(run)] == pytest.approx([line.get(key) for line in metrics(whole)])


def test_a_state_that_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(StagewiseError, match=r"callbacks\.mine: state_dict must give plain values"):
        stagewise.train(compose(tmp_path, callback("mine", "FailingCallback", "", "set")), tmp_path / "run")
    assert metrics(tmp_path / "run") == []


@pytest.mark.parametrize(
    ("trap", "overrides", "words"),
    [
        (layer("Trap", "raise", 6), ["partition.cuts=[norm]"], "worker 1: layer 'norm'"),
        (layer("Trap", "raise", 6), ["partition.cuts=[head]"], "worker 0: layer 'norm'"),
        (layer("Trap", "crash", 6), ["partition.cuts=[norm]", "trainer.max_restarts=1"], "worker 1 crashed"),
    ],
)
def test_on_end_follows_an_error_in_a_step(tmp_path, trap, overrides, words):
    ending = callback("ending", "Ending", tmp_path / "ends")
    with pytest.raises(StagewiseError, match=words):
        stagewise.train(compose(tmp_path, ending, *overrides, model=small_model(norm=trap)), tmp_path / "run")
    assert (tmp_path / "ends").read_text() == "failed in MainThread\n"
    assert checkpoints(tmp_path / "run") == []


def test_on_end_is_called_though_worker_0_is_stuck(tmp_path):
    model = gated(tmp_path)
    overrides = ["partition.cuts=[norm,gate]", "partition.placement=[0,1,0]", "trainer.max_restarts=0"]
    config = compose(tmp_path, callback("ending", "Ending", tmp_path / "ends"), *overrides, model=model)
    run = Background(config, tmp_path / "run").await_steps(7)
    run.signal(1, signal.SIGKILL)
    with pytest.raises(StagewiseError, match="worker 1 was killed"):
        run.result()
    assert (tmp_path / "ends").read_text().startswith("failed")


@pytest.mark.parametrize(("method", "words"), [("on_end", "on_end failed"), ("hang", "timeouts.shutdown")])
def test_trouble_in_on_end_does_not_bury_the_error(tmp_path, capfd, method, words):
    overrides = [callback("mine", "FailingCallback", tmp_path, method), "partition=single"]
    overrides += ["timeouts.shutdown=1"] * (method == "hang")
    with pytest.raises(StagewiseError, match="layer 'norm'"):
        model = small_model(norm=layer("Trap", "raise", 17))
        stagewise.train(compose(tmp_path, *overrides, model=model), tmp_path / "run")
    assert words in capfd.readouterr().err


@pytest.mark.long
def test_closing_the_terminal_saves(tmp_path, start):
    ours, theirs = pty.openpty()
    # A session's leader that opens a terminal gets it as its own, and SIGHUP when it closes.
    script = f'exec "$@" <{(name := os.ttyname(theirs))} >{name} 2>{name}'
    words = arguments(tmp_path, "data.num_workers=1", model=gated(tmp_path))
    run = start("sh", "-c", script, "-", *TRAIN, *words, environment={"TERM": "xterm"})
    os.set_blocking(ours, False)

    def is_at_the_gate():
        with open(ours, "rb", closefd=False) as screen:
            screen.read()
        return (tmp_path / "run" / "metrics.jsonl").exists() and len(metrics(tmp_path / "run")) == 7

    wait_until(is_at_the_gate)
    os.close(theirs)
    os.close(ours)
    log = tmp_path / "run" / "logs" / "run.log"
    wait_until(lambda: "SIGHUP: finishing the step" in log.read_text())
    (tmp_path / "open").touch()
    run.finish(130)
    summary = read_json(tmp_path / "run", "summary.json")
    assert (summary["signal"], summary["steps"]) == ("SIGHUP", checkpoints(tmp_path / "run")[-1])
    assert shlex.split(log.read_text().splitlines()[-1])[-1] == "trainer.resume=run"


@pytest.mark.long
@pytest.mark.cold_start
def test_under_nohup_a_run_goes_on(tmp_path, start):
    run = start("nohup", *TRAIN, *arguments(tmp_path, model=gated(tmp_path)))
    run.await_steps(tmp_path / "run", 7)
    for process in run.family():
        process.send_signal(signal.SIGHUP)
    (tmp_path / "open").touch()
    assert "Completed 20 steps" in run.finish().out


@pytest.mark.long
def test_cheap_checkpoints_are_taken_unasked(tmp_path):
    run = Background(compose(tmp_path, "trainer.steps=100000000"), tmp_path / "run").await_steps(1)
    wait_until(lambda: (tmp_path / "run" / "logs" / "run.log").read_text().count("saved ") >= 2, 400)
    run.signal(0, signal.SIGTERM)
    assert run.result().status == "interrupted"


@pytest.mark.long
@pytest.mark.parametrize("size", ["200k", "4k"])
def test_a_full_dev_shm_is_named(tmp_path, start, size):
    need(os.geteuid() == 0, "needs root, to mount a small /dev/shm")
    data = small_data(train=dataset("vectors", count=4000, width=64), batch_size=1000)
    model = small_model(first=layer("Linear", 64, 16))
    words = arguments(tmp_path, "data.num_workers=2", "partition=single", model=model, data=data)
    script = f'mount -t tmpfs -o size={size} tmpfs /dev/shm; exec "$@"'
    error = start("unshare", "--mount", "sh", "-c", script, "-", *TRAIN, *words).finish(1).err
    assert "/dev/shm" in error and "data.num_workers=2" in error and len(error.splitlines()) == 1


@pytest.mark.long
def test_the_command_that_is_printed_after_an_error_resumes(tmp_path, start):
    (trap := tmp_path / "trap").touch()
    model, data = small_model(norm=own("FailsInEvaluation", file=str(trap))), small_data(val=dataset("vectors"))
    failed = start(*TRAIN, *arguments(tmp_path, *SETTINGS, model=model, data=data)).finish(1)
    trap.unlink()
    resumed = start(sys.executable, *shlex.split(failed.out.splitlines()[-1])[1:]).finish()
    assert "Starting from step 3" in resumed.out


@pytest.mark.parametrize(
    ("limits", "hint"),
    [
        (["trainer.steps=null", "trainer.epochs=2"], "For 2 more epochs, set trainer.epochs=6."),
        (["trainer.steps=5", "trainer.epochs=2"], "set trainer.steps=25 trainer.epochs=6."),
        (["trainer.steps=99", "trainer.epochs=4"], "For 4 more epochs, set trainer.epochs=8."),
    ],
)
def test_the_hint_after_resuming_past_the_end_names_the_limit(tmp_path, reference, capfd, limits, hint):
    config = compose(tmp_path, f"trainer.resume={reference()}", "partition=single", *limits)
    stagewise.train(config, tmp_path / "run")
    assert hint in capfd.readouterr().err
