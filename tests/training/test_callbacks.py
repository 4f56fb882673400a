"""Callbacks, and the tools round stagewise: TensorBoard, Optuna and the shell's completion."""

import csv
import json
import shlex
import shutil
import signal
import subprocess

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stagewise
from stagewise import StagewiseError

from support.background import Background
from support.runs import BIN, TRAIN, arguments, compose, dataset, gated, losses, metrics, read_json, small_data, weights

WITH_VAL = small_data(val=dataset("vectors", seed=1))


def own(name, *arguments):
    return f"+callbacks.mine={{_target_:support.callbacks.{name},_args_:[{','.join(arguments)}]}}"


def test_a_tracker_sees_every_event_and_adds_a_metric(tmp_path):
    settings = ["trainer.steps=4", "trainer.eval_every=2", "trainer.checkpoint_every=3"]
    config = compose(tmp_path, own("Tracker", f"'{tmp_path}/log'"), *settings, data=WITH_VAL)
    stagewise.train(config, run := tmp_path / "run")
    events = json.loads((tmp_path / "log").read_text())
    saves = [f"checkpoint step-0000000{step}" for step in (2, 3, 4)]  # the first is the best so far
    assert [event for event in events if event not in saves] == [
        *("start 0", "step 1", "step 2", "evaluation 2", "step 3", "step 4", "evaluation 4"),
        "end completed with weights",
    ]
    assert [event for event in events if event in saves] == saves
    assert [line["doubled"] for line in metrics(run) if "loss" in line] == [2 * loss for loss in losses(run)]


@pytest.mark.long
def test_early_stopping_remembers_across_a_resume(tmp_path, capfd):
    settings = ["callbacks=early_stopping", "trainer.eval_every=2", "callbacks.early_stopping.min_delta=9"]
    whole = stagewise.train(compose(tmp_path, *settings, data=WITH_VAL), tmp_path / "whole")
    assert (whole.status, whole.steps) == ("completed", 8) and weights(whole.run_dir)
    assert "val_loss has not improved in 3 evaluations" in capfd.readouterr().out
    stagewise.train(compose(tmp_path, *settings, "trainer.steps=4", data=WITH_VAL), first := tmp_path / "first")
    resumed = stagewise.train(compose(tmp_path, *settings, f"trainer.resume={first}", data=WITH_VAL), tmp_path / "run")
    assert resumed.steps == 8
    improving = compose(
        tmp_path, *settings[:2], "callbacks.early_stopping.patience=4", "trainer.steps=12", data=WITH_VAL
    )
    assert stagewise.train(improving, tmp_path / "improving").steps == 12


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["callbacks=early_stopping"], r"callbacks\.early_stopping: .*needs trainer\.eval_every"),
        (
            ["callbacks=early_stopping", "trainer.eval_every=1", "callbacks.early_stopping.metric=val_acc"],
            "Did you mean 'val_accuracy'",
        ),
        ([own("Misspelt")], "on_steps would never be called. Did you mean 'on_step'"),
        ([own("Faulty", "raise")], r"(?s)callbacks\.mine: on_step failed.*callbacks\.py.*ZeroDivisionError"),
        ([own("Faulty", "text")], "added mood='fine'"),
    ],
)
def test_mistakes_in_callbacks(tmp_path, overrides, words):
    with pytest.raises(StagewiseError, match=words):
        stagewise.train(compose(tmp_path, "partition=single", *overrides, data=WITH_VAL), tmp_path / "run")


def test_tensorboard_shows_each_step_once_after_a_restart(tmp_path):
    settings = ["callbacks=tensorboard", "trainer.checkpoint_every=3"]
    run = Background(compose(tmp_path, *settings, model=gated(tmp_path), data=WITH_VAL), tmp_path / "run").await_steps(
        7
    )
    run.signal(1, signal.SIGKILL)
    (tmp_path / "open").touch()
    result = run.result()
    board = EventAccumulator(str(result.run_dir / "tensorboard")).Reload()
    assert [point.step for point in board.Scalars("loss")] == list(range(1, 21))
    assert [point.value for point in board.Scalars("loss")] == pytest.approx(losses(result.run_dir))
    assert board.Scalars("val_loss")[0].value == pytest.approx(result.val_loss)


@pytest.mark.long
def test_optuna_finds_the_job_with_the_lowest_loss(tmp_path, start):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=1"]
    search += ["hydra.sweeper.sampler.seed=1", "optimizer.lr=tag(log,interval(0.0001,0.1))", "hydra.sweep.dir=sweep"]
    start(*TRAIN, "-m", *arguments(tmp_path, "partition=single", *search, data=WITH_VAL)).finish()
    with (tmp_path / "sweep" / "sweep.csv").open() as stream:
        jobs = list(csv.DictReader(stream))
    best = min(jobs, key=lambda job: float(job["val_loss"]))
    found = yaml.safe_load((tmp_path / "sweep" / "optimization_results.yaml").read_text())
    assert len({job["val_loss"] for job in jobs}) == 4 and found["best_value"] == float(best["val_loss"])
    assert f"optimizer.lr={found['best_params']['optimizer.lr']}" in best["overrides"]
    assert read_json(tmp_path / "sweep" / best["job"], "summary.json")["status"] == "completed"


@pytest.mark.long
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("stagewise partition=u", ["partition=ushape"]),
        ("stagewise partition=4way trainer.micro", ["trainer.microbatches="]),
        ("stagewise topology=slurm topology.qu", ["topology.queue="]),
        ("python train.py backend=g", ["backend=gloo", "backend=grpc"]),
        ("stagewise --config-dir conf model=mi", ["model=mine"]),
    ],
)
def test_tab_completion_in_bash(tmp_path, typed, offered):
    arguments(tmp_path)
    shutil.copy(TRAIN[1], tmp_path)
    script = f"""
        PATH={shlex.quote(str(BIN))}:$PATH
        eval "$({"python train.py" if "python" in typed else "stagewise"} -sc install=bash)"
        COMP_LINE={shlex.quote(typed)}; COMP_POINT=${{#COMP_LINE}}; COMP_WORDS=($COMP_LINE)
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        hydra_bash_completion
        printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    shown = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (shown.stdout.split(), shown.stderr) == (offered, "")
