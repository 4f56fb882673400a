"""What the test cluster cannot show: a second cluster, a disk that lags, a hub. Slurm's programs are scripts here."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import stagewise
from stagewise import RunResult, StagewiseError
from stagewise.cluster.topologies.slurm import submission
from stagewise.cluster.topologies.slurm.frozen import thaw

from support.runs import compose, read_json


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Installs programs by name, and returns the log of their calls."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)

    def site(**programs):
        for name, body in {"sbatch": "echo 77", **programs}.items():
            (tmp_path / "bin" / name).write_text(f'#!/bin/sh\necho {name} "$@" >>{tmp_path}/calls\n{body}\n')
            (tmp_path / "bin" / name).chmod(0o755)
        return tmp_path / "calls"

    return site


def submit(tmp_path, *overrides):
    return stagewise.train(compose(tmp_path, "topology=slurm", *overrides), tmp_path / "run")


def test_a_job_is_followed_and_cancelled_on_its_own_cluster(tmp_path, site):
    squeue = f"""[ "$1" = --clusters=other ] || exit
        echo CLUSTER: other
        if grep -q scancel calls; then echo '77|CANCELLED|None'; exit; fi
        echo '77|RUNNING|None'; kill -{signal.SIGTERM:d} {os.getpid()}"""
    calls = site(sbatch="echo '77;other'", squeue=squeue, scancel="")
    assert submit(tmp_path).status == "interrupted"
    assert "scancel --clusters=other 77\n" in calls.read_text()


@pytest.mark.parametrize("state", ["COMPLETED", "TIMEOUT", "PREEMPTED"])
def test_a_summary_that_the_disk_hides_is_awaited_and_kept(tmp_path, site, monkeypatch, state):
    RunResult(tmp_path, "completed", steps=20).write()
    site(squeue=f"cp summary.json run/; echo '77|{state}|None'")
    misses, read, exists = iter(range(3)), RunResult.read, Path.exists
    monkeypatch.setattr(RunResult, "read", lambda run_dir: read(run_dir) if next(misses, None) is None else None)
    monkeypatch.setattr(Path, "exists", lambda path: path.name != "summary.json" and exists(path))
    assert submit(tmp_path).steps == read_json(tmp_path / "run", "summary.json")["steps"] == 20
    assert not (tmp_path / "run" / "report.html").exists()


def test_a_job_that_is_preempted_for_good_has_ended(tmp_path, site):
    site(squeue="echo '77|PREEMPTED|None'")
    with pytest.raises(StagewiseError, match=r"ended as PREEMPTED.*topology\.queue"):
        submit(tmp_path)
    assert read_json(tmp_path / "run", "summary.json")["status"] == "failed"


def test_a_refusal_by_slurm_leaves_the_earlier_run(tmp_path, site):
    site(sbatch="echo invalid partition >&2; exit 1")
    run = shutil.copytree(Path(__file__).parents[2] / "fixtures" / "format-1", tmp_path / "run")
    before = sorted(run.rglob("*"))
    with pytest.raises(StagewiseError, match=r"topology\.queue"):
        submit(tmp_path)
    assert sorted(run.rglob("*")) == before


def test_a_hub_model_is_fetched_before_submitting(tmp_path, site, monkeypatch):
    calls = site()
    (snapshot := tmp_path / "hub/models--a--b/snapshots" / ("c" * 40)).mkdir(parents=True)
    monkeypatch.setattr(submission, "find_folder", lambda *_: None if calls.exists() else snapshot)
    monkeypatch.setenv("HF_HUB_CACHE", "the node's own")
    config = stagewise.compose(["topology=slurm", "topology.wait=false", "model=huggingface", "model.name=a/b"])
    stagewise.train(config, tmp_path / "run")
    (tmp_path / "hub").rename(tmp_path / "not shared")
    assert thaw(tmp_path / "run").spec.model.revision is None and os.environ["HF_HUB_CACHE"] == "the node's own"
    (tmp_path / "not shared").rename(tmp_path / "hub")
    model = thaw(tmp_path / "run").spec.model
    assert (model.name, model.revision, os.environ["HF_HUB_CACHE"]) == ("a/b", snapshot.name, str(tmp_path / "hub"))
