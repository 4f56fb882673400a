"""callbacks=wandb and callbacks=mlflow against the real libraries, offline; and trackers that fail."""

import contextlib
import json
import os
import signal
import socket
import sqlite3
import struct

import psutil
import pytest

from stagewise import StagewiseError
from stagewise.callbacks import MLflow, Run, WandB
from stagewise.config.spec import make_spec

from support.background import Background
from support.runs import compose, dataset, gated, losses, small_data, wait_until

SAMPLE = {"step": 0, "prompt": [{"role": "user", "content": "a secret"}], "text": "yes", "reference": None}


@pytest.fixture(autouse=True)
def proxy(monkeypatch, tmp_path):
    """Sends all web traffic to a socket that never answers, and hides the variables that silence telemetry in CI."""
    for name in [name for name in os.environ if name.upper().startswith(("WANDB_", "MLFLOW_", "NO_PROXY"))]:
        monkeypatch.delenv(name)
    for name in ("CI", "GITHUB_ACTIONS", "DO_NOT_TRACK"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        server.setblocking(False)
        yield server


def was_contacted(server):
    try:
        server.accept()[0].close()
    except BlockingIOError:
        return False
    return True


def wandb_records(run_dir):
    """Reads W&B's files, which are LevelDB logs with a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(run_dir.glob("trackers/wandb/offline-run-*/*.wandb")):
        content, at, whole = file.read_bytes(), 7, b""
        while at + 7 <= len(content):
            _, size, part = struct.unpack_from("<IHB", content, at)
            whole, at = whole + content[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 32768 if -at % 32768 < 7 else 0
            if part in (1, 4):
                yield Record.FromString(whole)
                whole = b""


def wandb_history(run_dir):
    rows = [record.history.item for record in wandb_records(run_dir) if record.HasField("history")]
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]


def query(directory, text):
    with contextlib.closing(sqlite3.connect(directory / "mlflow.db")) as database:
        return database.execute(text).fetchall()


def a_run(tmp_path):
    said = []
    (tmp_path / "run").mkdir()
    return Run(tmp_path / "run", make_spec(compose(tmp_path)).plain(), 0, note=said.append, warn=said.append), said


def step(number):
    return {"step": number, "loss": 1 / number, "samples": 4, "seconds": 0.5, "odd/(name)": 1}


@pytest.mark.long
def test_both_trackers_get_each_step_once_across_a_restart_and_contact_nothing(tmp_path, proxy, monkeypatch, capfd):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    settings = ["callbacks=[wandb,mlflow]", "callbacks.wandb.wait=150", "callbacks.mlflow.wait=150"]
    settings += ["callbacks.wandb.offline=true", "trainer.checkpoint_every=3", "trainer.eval_every=10"]
    config = compose(tmp_path, *settings, model=gated(tmp_path), data=small_data(val=dataset("vectors", seed=1)))
    run = Background(config, run_dir := tmp_path / "run").await_steps(7)
    run.signal(0, signal.SIGKILL)
    (tmp_path / "open").touch()
    result, expected = run.result(), list(enumerate(losses(run_dir), 1))
    assert result.restarts == 1 and len(expected) == 20 and not was_contacted(proxy)
    shown = capfd.readouterr()
    assert "wandb sync run/trackers/wandb/offline-run-" in shown.out and "The tracker" not in shown.err

    assert query(tmp_path, "select name, status from runs") == [("run", "FINISHED")]
    assert query(tmp_path, "select step, value from metrics where key = 'loss' order by step") == expected
    assert query(tmp_path, "select step, value from metrics where key = 'val_loss' order by step")[1] == (
        20,
        result.val_loss,
    )
    settings = dict(query(tmp_path, "select key, value from params"))
    assert settings["optimizer.lr"] == "0.05" and not any(key.startswith("topology") for key in settings)

    history, records = wandb_history(run_dir), list(wandb_records(run_dir))
    assert [(row["step"], row["loss"]) for row in history if "loss" in row] == expected
    assert [row["step"] for row in history if "val_loss" in row] == [10, 20]
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    assert not {record.WhichOneof("record_type") for record in records} & {"stats", "output_raw"}


@pytest.mark.long
def test_samples_go_only_where_asked_and_wandb_without_a_login_works_offline(tmp_path, proxy):
    run, said = a_run(tmp_path)
    trackers = [WandB(samples=True, wait=150), MLflow(samples=True, wait=150)]
    for tracker in trackers:
        tracker.on_start(run)
        tracker.on_samples(run, [SAMPLE])
        tracker.on_step(run, step(1))
    for tracker in trackers:
        tracker.on_end(run, "interrupted")
    assert len(troubles := [text for text in said if "The tracker" in text]) == 1 and "wandb login" in troubles[0]
    assert 8 in [row.get("samples_per_second") for row in wandb_history(run.directory)] and not was_contacted(proxy)
    assert "a secret" in next(run.directory.glob("trackers/wandb/*/files/media/table/*")).read_text()
    assert json.loads(next(tmp_path.glob("mlruns/**/samples/00000000.json")).read_text()) == [SAMPLE]
    assert query(tmp_path, "select status from runs") == [("KILLED",)]


def stand_in(tmp_path, monkeypatch, source):
    (tmp_path / "libraries").mkdir()
    (tmp_path / "libraries" / "mlflow.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "libraries")


@pytest.mark.parametrize(
    ("source", "wait", "words"),
    [
        ("raise ConnectionError('https://me:password@host')", 100, "failed with ConnectionError."),
        ("import os; os.abort()", 100, "ended with status -6."),
        ("import os, signal; os.kill(os.getpid(), signal.SIGSTOP)", 0.5, "did not finish within 0.5 s"),
    ],
)
def test_a_tracker_that_fails_crashes_or_hangs_only_warns(tmp_path, monkeypatch, source, wait, words):
    stand_in(tmp_path, monkeypatch, source)
    (run, said), tracker = a_run(tmp_path), MLflow(wait=wait)
    tracker.on_start(run)
    process = psutil.Process(tracker._process.pid)
    wait_until(lambda: process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
    for number in range(1, 3000):  # far more than a pipe holds
        tracker.on_step(run, step(number))
    tracker.on_samples(run, [SAMPLE])
    assert b"secret" not in tracker._unsent
    tracker.on_end(run, "completed")
    assert len(said) == 1 and words in said[0] and "password" not in said[0]
    wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)


def test_a_hanging_tracker_ends_by_itself_once_worker_0_is_gone(tmp_path, monkeypatch):
    stand_in(tmp_path, monkeypatch, "import threading; threading.Event().wait()")
    (run, _), tracker = a_run(tmp_path), MLflow(wait=0.1)
    tracker.on_start(run)
    tracker._input.close()
    assert tracker._process.wait(100) == -signal.SIGALRM


@pytest.mark.long
def test_a_run_completes_although_its_server_never_answers(tmp_path, proxy, reference, capfd):
    address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    settings = ["callbacks=mlflow", f"callbacks.mlflow.tracking_uri='{address}'", "callbacks.mlflow.wait=1"]
    run = Background(compose(tmp_path, *settings, "partition=single", model=gated(tmp_path)), tmp_path / "run")
    with contextlib.ExitStack() as held:
        proxy.settimeout(120)
        held.enter_context(proxy.accept()[0])
        (tmp_path / "open").touch()
        assert losses(run.result().run_dir) == pytest.approx(losses(reference()))
    assert "The tracker mlflow did not finish within 1 s" in capfd.readouterr().err


def test_a_library_that_is_not_installed_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(WandB, "_library", "absent")
    (tmp_path / "libraries" / "absent").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "libraries")
    with pytest.raises(StagewiseError, match=r"pip install 'stagewise\[absent\]'"):
        WandB().on_start(a_run(tmp_path)[0])
