"""A directory holds one run at a time, and a refused command leaves it as it was."""

import shutil
import signal

import pytest

import stagewise
from stagewise import StagewiseError

from support.background import Background
from support.runs import TRAIN, Command, arguments, compose, gated, layer, losses, read_json, small_model


def contents(directory):
    return {str(path.relative_to(directory)): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def typed_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("typed")
    Command([*TRAIN, *arguments(directory, "trainer.steps=3", "partition=single")], directory).finish()
    return directory / "run"


@pytest.fixture
def finished(typed_run, tmp_path):
    return shutil.copytree(typed_run, tmp_path / "run")


@pytest.mark.long
def test_a_second_live_run_is_refused(tmp_path, start):
    first = Background(compose(tmp_path, model=gated(tmp_path)), run := tmp_path / "run").await_steps(7)
    for more in ([], [f"trainer.resume={run}"], ["trainer.steps=-1"]):
        error = start(*TRAIN, *arguments(tmp_path, *more)).finish(1).err
        assert "is in use by another run (process" in error or more == ["trainer.steps=-1"]
    assert not [name for name in ("summary.json", ".hydra", "earlier-1") if (run / name).exists()]
    assert "<small>running</small>" in (run / "report.html").read_text()
    (tmp_path / "open").touch()
    assert first.result().status == "completed" and len(losses(run)) == 20
    assert not (run / ".lock").exists()


@pytest.mark.long
def test_a_killed_run_is_resumed_in_place(tmp_path, start):
    killed = start(*TRAIN, *arguments(tmp_path, "trainer.checkpoint_every=2", model=gated(tmp_path)))
    killed.await_steps(run := tmp_path / "run", 7)
    killed.process.send_signal(signal.SIGKILL)
    killed.finish(None)
    assert stagewise.train(compose(tmp_path, f"trainer.resume={run}"), run).steps == 20


@pytest.mark.parametrize(
    ("overrides", "changes"),
    [
        (["trainer.steps=-1"], {}),
        ([], {"head": layer("Missing")}),
        (["+optimizer.momentun=1"], {}),
        (["callbacks=[tensorboard,early_stopping]"], {}),
        (["trainer.resume={run}"], {"head": layer("Linear", 16, 5)}),
        (["trainer.resume={run}", "callbacks=early_stopping"], {}),
        (["trainer.resume={run}", "action=evaluate"], {}),
        (["topology=torchrun"], {}),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, finished, overrides, changes):
    before, overrides = contents(finished), [word.format(run=finished) for word in overrides]
    with pytest.raises(StagewiseError):
        stagewise.train(compose(tmp_path, *overrides, model=small_model(**changes)), finished)
    assert contents(finished) == before


@pytest.mark.long
def test_a_refused_sweep_leaves_the_earlier_one(tmp_path, start):
    def sweep(*overrides):
        return start(*TRAIN, "-m", *arguments(tmp_path, "partition=single", "hydra.sweep.dir=sweep", *overrides))

    sweep("trainer.steps=1,2").finish()
    before = contents(tmp_path / "sweep")
    sweep("trainer.steps=-1,-2").finish(1)
    assert contents(tmp_path / "sweep") == before
    sweep("trainer.steps=3").finish()
    for name in ("sweep.csv", "report.html", "multirun.yaml"):
        assert contents(tmp_path / "sweep" / "earlier-1")[name] == before[name] != contents(tmp_path / "sweep")[name]


@pytest.mark.long
def test_from_the_command_line_an_earlier_run_stays_or_moves_whole(tmp_path, start, finished):
    before = contents(finished)
    assert ".hydra/overrides.yaml" in before
    start(*TRAIN, *arguments(tmp_path, "trainer.steps=-1")).finish(1)
    assert contents(finished) == before
    assert "now in earlier-1/" in start(*TRAIN, *arguments(tmp_path, "trainer.steps=2")).finish().out
    assert contents(finished / "earlier-1") == before
    assert "trainer.steps=2\n" in (finished / ".hydra" / "overrides.yaml").read_text()
    assert (len(losses(finished)), len(read_json(finished, "workers.json"))) == (2, 2)
    assert "parameters in 2 stages" in (finished / "logs" / "run.log").read_text()
