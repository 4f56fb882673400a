"""Checkpoints, resuming, restarts and signals."""

import csv
import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import stagewise
from stagewise import StagewiseError

from support.background import Background
from support.datasets import vectors
from support.needs import long, need
from support.oracle import assert_same_run
from support.runs import (
    ROOT,
    TRAIN,
    arguments,
    compose,
    dataset,
    gated,
    layer,
    losses,
    metrics,
    read_json,
    small_data,
    small_model,
    wait_until,
    weights,
)

MODEL = {**small_model(act=layer("Dropout", 0.2)), "tie": [["block.0.weight", "block.4.weight"]]}
DATA = small_data(train=dataset("Augmented"), val=dataset("vectors", seed=1), shuffle=True)
SETTINGS = ["optimizer=adamw", "lr_scheduler=cosine", "trainer.checkpoint_every=3", "trainer.eval_every=6"]
FIXTURE = ROOT / "tests" / "fixtures" / "format-1"


def configure(directory, *overrides, model=MODEL):
    return compose(directory, *SETTINGS, *overrides, model=model, data=DATA)


@pytest.fixture(scope="module")
def unbroken(reference):
    return reference(*SETTINGS, "trainer.keep_checkpoints=99", model=MODEL, data=DATA)


def assert_goes_on(run_dir, unbroken, step):
    assert losses(run_dir) == pytest.approx(losses(unbroken)[step:], abs=1e-5)
    torch.testing.assert_close(weights(run_dir), weights(unbroken), atol=1e-5, rtol=1e-5)


def digest(directory):
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in directory.rglob("*") if file.is_file()}


@pytest.mark.long
def test_stopped_in_mid_epoch_and_resumed_on_1_2_and_4_workers(tmp_path, unbroken):
    run = Background(configure(tmp_path, model=gated(tmp_path, MODEL)), first := tmp_path / "first").await_steps(7)
    run.signal(1, signal.SIGUSR2)
    wait_until(lambda: "finishing the step" in (first / "logs" / "run.log").read_text())
    (tmp_path / "open").touch()
    stopped = run.result()
    assert stopped.status == "interrupted" and 8 <= stopped.steps < 20
    before = digest(first)
    for name, overrides in {
        "one": ["partition=single"],
        "two": ["partition=ushape", "backend=grpc", "seed=5"],
        "four": ["partition=4way", "backend=gloo", "schedule=gpipe"],
    }.items():
        stagewise.train(configure(tmp_path, f"trainer.resume={first}", *overrides), tmp_path / name)
        assert_goes_on(tmp_path / name, unbroken, stopped.steps)
    assert digest(first) == before


def test_a_stream_resumes_in_mid_epoch(tmp_path, reference):
    data = small_data(train=dataset("Stream"))
    stagewise.train(compose(tmp_path, "trainer.steps=7", data=data), tmp_path / "first")
    stagewise.train(compose(tmp_path, f"trainer.resume={tmp_path}/first", data=data), tmp_path / "run")
    assert_goes_on(tmp_path / "run", reference(), 7)


def test_resuming_in_place_keeps_each_step_once(tmp_path, reference):
    stagewise.train(compose(tmp_path, "trainer.steps=7", "trainer.checkpoint_every=3"), run := tmp_path / "run")
    with pytest.raises(StagewiseError, match="would overwrite step-00000007"):
        stagewise.train(compose(tmp_path, f"trainer.resume={run}/checkpoints/step-00000003"), run)
    stagewise.train(compose(tmp_path, f"trainer.resume={run}"), run)
    assert_same_run(run, reference())


def test_a_new_learning_rate_takes_effect_on_resume(tmp_path, reference):
    stagewise.train(
        compose(tmp_path, f"trainer.resume={reference()}", "trainer.steps=21", "optimizer.lr=0.5"), tmp_path / "run"
    )
    assert [(record["step"], record["lr"]) for record in metrics(tmp_path / "run")] == [(21, 0.5)]


@pytest.mark.parametrize(
    ("backend", "rank", "number"),
    [
        ("rpc", 0, signal.SIGKILL),
        ("rpc", 2, signal.SIGSTOP),
        ("gloo", 1, signal.SIGKILL),
        ("grpc", 2, signal.SIGKILL),
        long("grpc", 0, signal.SIGSTOP),
    ],
)
def test_a_run_restarts_by_itself(tmp_path, unbroken, capfd, backend, rank, number):
    overrides = [f"backend={backend}", "partition.stages=3", "timeouts.heartbeat=2"]
    run = Background(configure(tmp_path, *overrides, model=gated(tmp_path, MODEL)), tmp_path / "run").await_steps(7)
    run.signal(rank, number)
    wait_until(lambda: "Restarting" in (tmp_path / "run" / "logs" / "run.log").read_text())
    (tmp_path / "open").touch()
    assert run.result().restarts == 1
    assert f"warning: worker {rank}" in capfd.readouterr().err
    assert_same_run(tmp_path / "run", unbroken)
    assert [record["step"] for record in metrics(tmp_path / "run")] == [record["step"] for record in metrics(unbroken)]


def test_restarts_are_limited_and_start_afresh_without_a_checkpoint(tmp_path):
    config = compose(tmp_path, "trainer.max_restarts=2", model=small_model(norm=layer("Trap", "crash", 9)))
    with pytest.raises(StagewiseError, match=r"trainer\.max_restarts=2"):
        stagewise.train(config, tmp_path / "run")
    assert read_json(tmp_path / "run", "summary.json")["restarts"] == 2
    assert [record["step"] for record in metrics(tmp_path / "run")] == [1, 2]


def test_a_worker_killed_for_memory_is_told_apart(tmp_path):
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    # Inside the test's own cgroup, so that the machine's limits go on applying.
    group = Path("/sys/fs/cgroup/memory", own.get("memory", "").lstrip("/"), f"stagewise-test-{os.getpid()}")
    limit = "memory.limit_in_bytes"
    need("memory" in own and os.access(group.parent, os.W_OK), "needs root and cgroup v1, to limit a worker's memory")
    group.mkdir()
    try:
        (group / limit).write_text(str(200 << 20))
        model = small_model(norm=layer("Glutton", str(group)))
        with pytest.raises(StagewiseError, match=r"worker 1 was killed for using too much memory.*partition\.stages"):
            stagewise.train(
                compose(tmp_path, "trainer.max_restarts=0", "partition.cuts=[norm]", model=model), tmp_path / "run"
            )
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


@pytest.mark.parametrize(("number", "everyone"), [(signal.SIGINT, False), long(signal.SIGTERM, True)])
def test_a_signal_saves_and_prints_the_command_that_resumes(tmp_path, start, unbroken, number, everyone):
    words = arguments(tmp_path, *SETTINGS, "data.num_workers=1", model=gated(tmp_path, MODEL), data=DATA)
    run = start(*TRAIN, *words)
    run.await_steps(tmp_path / "run", 7)
    for process in run.family() if everyone else [run.process]:
        process.send_signal(number)
    wait_until(lambda: "finishing the step" in run.out)
    (tmp_path / "open").touch()
    command = shlex.split(run.finish(130).out.splitlines()[-1])
    summary = read_json(tmp_path / "run", "summary.json")
    assert (summary["status"], run.err) == ("interrupted", "")
    start(sys.executable, *command[1:]).finish()
    assert_goes_on(next(tmp_path.glob("outputs/*/*")), unbroken, summary["steps"])


def test_the_last_few_and_the_best_are_kept(tmp_path):
    data = small_data(val=dataset("vectors", seed=1, count=4))
    overrides = ["trainer.checkpoint_every=1", "trainer.eval_every=1", "trainer.keep_checkpoints=2", "optimizer.lr=0.4"]
    stagewise.train(compose(tmp_path, *overrides, data=data), run := tmp_path / "run")
    best = min((record["val_loss"], record["step"]) for record in metrics(run) if "val_loss" in record)[1]
    assert best < 19
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [f"step-{n:08d}" for n in (best, 19, 20)]


@pytest.mark.parametrize("pattern", ["weights/*head*", "optimizer/*first*", "manifest.json"])
def test_a_damaged_file_is_named_and_the_checkpoint_before_is_used(tmp_path, unbroken, capfd, pattern):
    shutil.copytree(unbroken, tmp_path / "old")
    file = next((tmp_path / "old" / "checkpoints" / "step-00000020").glob(pattern))
    content = file.read_bytes()
    file.write_bytes(content.replace(b'"epoch": 3', b'"epoch": 2') if file.suffix == ".json" else content[:-1] + b"?")
    stagewise.train(configure(tmp_path, f"trainer.resume={tmp_path}/old"), tmp_path / "run")
    assert f"{file} is damaged" in capfd.readouterr().err
    assert_goes_on(tmp_path / "run", unbroken, 18)


@pytest.mark.long
def test_a_full_disk_leaves_the_checkpoint_before(tmp_path, start, unbroken):
    need(os.geteuid() == 0, "needs root, to mount a small disk")
    (tmp_path / "run").mkdir()
    words = arguments(tmp_path, *SETTINGS, "trainer.keep_checkpoints=9", model=MODEL, data=DATA)
    script = 'mount -t tmpfs -o size=340k tmpfs run; "$@"; status=$?; cp -r run kept; exit $status'
    assert "No space left" in start("unshare", "--mount", "sh", "-c", script, "-", *TRAIN, *words).finish(1).err
    last = max(path.name for path in (tmp_path / "kept" / "checkpoints").iterdir())
    stagewise.train(configure(tmp_path, f"trainer.resume={tmp_path}/kept"), tmp_path / "resumed")
    assert_goes_on(tmp_path / "resumed", unbroken, int(last.removeprefix("step-")))


def test_a_model_that_does_not_fit_is_refused(tmp_path, unbroken):
    other = small_model(head=layer("Linear", 16, 5), act=layer("PReLU"), norm=layer("Identity"))
    with pytest.raises(StagewiseError) as refusal:
        stagewise.train(configure(tmp_path, f"trainer.resume={unbroken}", model=other), tmp_path / "run")
    for words in ("head.weight ([4, 16] stored, [5, 16] in the model)", "act.weight [1]", "norm.bias [16]"):
        assert words in str(refusal.value)
    partial = [f"model.weights={unbroken}", "model.partial_weights=true", "model.freeze=[first]"]
    stagewise.train(configure(tmp_path, *partial, model=other), tmp_path / "partial")
    assert torch.equal(weights(tmp_path / "partial")["first.weight"], weights(unbroken)["first.weight"])


@pytest.mark.parametrize("source", ["trainer.resume={}", "model.weights={}/weights"])
def test_evaluate_and_predict(tmp_path, unbroken, source):
    trained = source.format(unbroken)
    result = stagewise.train(configure(tmp_path, "action=evaluate", "partition=4way", trained), tmp_path / "evaluate")
    assert result.val_loss == pytest.approx(metrics(unbroken)[-1]["val_loss"], abs=1e-5)

    data = {"predict": dataset("vectors", count=41, seed=2, labelled=False), "batch_size": 6}
    stagewise.train(compose(tmp_path, "action=predict", trained, model=MODEL, data=data), run := tmp_path / "predict")
    expected = stagewise.load_model(unbroken)(vectors(41, seed=2).tensors[0]).detach()
    torch.testing.assert_close(load_file(run / "predictions" / "part-00000.safetensors")["output"], expected)
    with (run / "predictions.csv").open() as stream:
        assert [float(row["output_1"]) for row in csv.DictReader(stream)] == pytest.approx(expected[:, 1], abs=1e-5)


def test_format_1_still_opens(tmp_path):
    """The fixture is three steps of this config. It must never be made again."""
    model = {"layers": {"first": layer("Linear", 8, 4), "drop": layer("Dropout", 0.1), "head": layer("Linear", 4, 4)}}
    overrides = ["optimizer=adamw", "lr_scheduler=cosine", "lr_scheduler.T_max=6", "trainer.steps=6"]
    stagewise.train(compose(tmp_path, *overrides, model=model), tmp_path / "whole")
    stagewise.train(compose(tmp_path, *overrides, f"trainer.resume={FIXTURE}", model=model), tmp_path / "run")
    assert_goes_on(tmp_path / "run", tmp_path / "whole", 3)
    torch.testing.assert_close(dict(stagewise.load_model(FIXTURE).state_dict()), weights(FIXTURE))
    checkpoint = stagewise.load_model(FIXTURE / "checkpoints" / "step-00000003")
    torch.testing.assert_close(dict(checkpoint.state_dict()), weights(FIXTURE))


def test_resuming_past_the_end_says_that_steps_are_a_total(tmp_path, reference, capfd):
    stagewise.train(compose(tmp_path, f"trainer.resume={reference()}", "trainer.steps=5"), tmp_path / "run")
    assert "For 5 more, set trainer.steps=25." in capfd.readouterr().err


@pytest.mark.long
def test_a_short_bout_of_chaos(tmp_path):
    need(os.geteuid() == 0, "needs root, to mount a small disk")
    script = ROOT / "benchmarks" / "chaos.py"
    chaos = subprocess.run([sys.executable, script, "--faults=5"], cwd=tmp_path, capture_output=True, text=True)
    assert chaos.returncode == 0 and "5 faults {" in chaos.stdout, chaos.stdout + chaos.stderr
