"""train.py and the installed command, as users type them."""

import csv
import os
import pty
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import textwrap

import pytest

import stagewise

from support.runs import ROOT, TRAIN, arguments, losses, read_json, write_conf


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--help"], ["ushape", "clip_norm: null", "topology=slurm", "--config-dir"]), (["--cfg", "job"], ["stages: 2"])],
)
def test_help_and_the_config_need_no_torch(flags, words):
    shown = subprocess.run([sys.executable, "-X", "importtime", *TRAIN[1:], *flags], capture_output=True, text=True)
    assert shown.returncode == 0 and all(word in shown.stdout for word in words)
    assert "| torch" not in shown.stderr.replace("  ", "")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("trainer.step=3", "Did you mean 'trainer.steps'"),
        ("callbacks=earlystop", "Did you mean 'early_stopping'"),
        ("-m partition=2way,4ways", "Did you mean '4way'"),
        ("topology=slurm topology.partition=cpu", "is topology.queue"),
        ("topology=slurm partition=cpu", "is topology.queue"),
        ("callbacks.early_stopping.patience=2", "Add callbacks=early_stopping."),
    ],
)
def test_a_mistake_is_one_line(start, mistake, words):
    error = start(*TRAIN, *mistake.split()).finish(1).err
    assert error.count("\n") == 1 and words in error


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        ("hydra.run.dir=file/run", "file/run: Not a directory. Choose another hydra.run.dir."),
        ("-m seed=1,2 hydra.sweep.dir=file/sweep", "file/sweep: Not a directory. Choose another hydra.sweep.dir."),
        pytest.param(f"from_run={'x' * 300}", ": File name too long.", id="from_run"),
    ],
)
def test_an_error_of_the_system_names_the_key_only_if_that_is_to_blame(tmp_path, start, words, ending):
    (tmp_path / "file").touch()
    error = start(*TRAIN, *words.split()).finish(1).err
    assert error.count("\n") == 1 and error.endswith(f"{ending}\n")


def test_an_error_outside_the_run_directory_is_not_blamed_on_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(stagewise.StagewiseError, match=r"gone/stagewise-code-\w+: No such file or directory\.$"):
        stagewise.train(stagewise.compose([]), tmp_path / "run")


@pytest.mark.long
def test_a_sweep_goes_on_past_failures_and_ends_with_a_table(tmp_path, start):
    overrides = arguments(tmp_path, "partition.stages=1,99,4,8", f"hydra.sweep.dir={tmp_path}/sweep")
    sweep = start(*TRAIN, "-m", *overrides).finish(1)
    with (tmp_path / "sweep" / "sweep.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    assert [row["status"] for row in rows] == ["completed", "failed", "completed", "completed"]
    assert "partition.stages=99" in rows[1]["overrides"] and "partition.stages=99" in sweep.err
    assert all(float(rows[0][column]) > 0 for column in ("final_loss", "samples_per_second", "peak_rss_mb"))
    assert "samples/s  peak MB" in sweep.out
    for job in "23":
        assert losses(tmp_path / "sweep" / job) == pytest.approx(losses(tmp_path / "sweep" / "0"), abs=1e-5)
    pids = [worker["pid"] for job in "023" for worker in read_json(tmp_path / "sweep" / job, "workers.json")]
    assert len(set(pids)) == 13


@pytest.mark.long
def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([*TRAIN, *arguments(tmp_path)], stdout=theirs, stdin=theirs, env=environment) as run:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError):  # at the end of the output
            while True:
                screen += os.read(ours, 4096)
    os.close(ours)
    assert run.returncode == 0
    assert all(word in screen.decode() for word in ("━", "step 20/20", "loss", "samples/s", "left"))


@pytest.mark.long
def test_a_script_needs_no_main_guard_and_may_define_its_own_layers(tmp_path, start):
    write_conf(tmp_path)
    script = """
        import stagewise, torch

        class Double(torch.nn.Module):
            def forward(self, x):
                return 2 * x

        cfg = stagewise.compose(["model=mine", "data=mine", "trainer.steps=3"], "conf")
        cfg.model.layers.act._target_ = "__main__.Double"
        result = stagewise.train(cfg)
        print("RESULT", result.steps, type(stagewise.load_model(result.run_dir).act).__name__)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    assert start(sys.executable, "script.py").finish().out.count("RESULT 3 Double") == 1


@pytest.mark.long
def test_gloo_works_where_torch_has_no_rpc(tmp_path, start):
    (tmp_path / "sitecustomize.py").write_text(
        "import torch.distributed.rpc as rpc\nrpc.is_available = lambda: False\ndel rpc.functions\n"
    )
    environment = {"PYTHONPATH": f"{tmp_path}:{ROOT / 'tests'}"}
    sweep = start(
        *TRAIN, "-m", *arguments(tmp_path, "backend=rpc,gloo", "hydra.sweep.dir=out"), environment=environment
    )
    assert "Use backend=grpc" in sweep.finish(1).err
    assert len(losses(tmp_path / "out" / "1")) == 20


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git", "editable"])
def test_the_installed_command_trains_an_own_model_elsewhere(tmp_path, start, source):
    copy, venv, project = tmp_path / "copy", tmp_path / "venv", tmp_path / "project"
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    # The new venv borrows the dependencies, but not the editable stagewise, whose .pth file it does not read.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [venv / "bin" / "python", "-m", "pip", "-q"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, copy], check=True)
        package = [next(tmp_path.glob("stagewise-*.whl"))]
    elif source == "git":
        commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm copy"
        subprocess.run(commit, shell=True, cwd=copy, check=True)
        package = [f"git+file://{copy}"]
    else:
        package = ["-e", ".[hf]"]
    installing = [*pip, "install", *offline, "--ignore-installed", *package]
    assert (
        "does not provide"
        not in subprocess.run(installing, cwd=copy, check=True, stderr=subprocess.PIPE, text=True).stderr
    )
    if source != "editable":
        shutil.rmtree(copy)

    project.mkdir()
    shutil.copy(ROOT / "tests" / "support" / "datasets.py", project / "mylib.py")
    write_conf(project, data={"train": {"_target_": "mylib.vectors"}})
    words = ["--config-dir", "conf", "model=mine", "data=mine", "trainer.steps=5"]
    run = start(venv / "bin" / "stagewise", *words, directory=project, environment={"PYTHONPATH": ""}).finish()
    assert run.err == ""
    assert len(losses(next(project.glob("outputs/*/*")))) == 5
    assert list(project.glob("outputs/*/*/report.html"))
    assert source == "editable" or list(venv.glob("lib/*/site-packages/stagewise/py.typed"))
