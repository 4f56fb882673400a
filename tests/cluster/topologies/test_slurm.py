"""topology=slurm, on a real Slurm of four nodes."""

import csv
import re
import shlex
import signal
import subprocess

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise import StagewiseError
from stagewise.cluster.topologies.slurm.notation import expand_nodes
from stagewise.cluster.topologies.slurm.script import batch_script
from stagewise.config.spec import make_spec

from support.hosts import raised
from support.needs import need_programs
from support.oracle import assert_same_run, train_plainly
from support.runs import (
    TRAIN,
    arguments,
    compose,
    gated,
    losses,
    read_json,
    small_data,
    steps_done,
    wait_until,
    weights,
)

NODES = ["C1-01", "C1-02", "C2-01", "C2-02"]


@pytest.fixture(scope="module")
def cluster():
    with raised("slurm") as hosts:
        yield hosts


@pytest.fixture
def login(cluster, start):
    yield lambda *words: start(*cluster.on("login", *words))
    cluster.shell("login", "scancel --user=root")
    wait_until(lambda: not cluster.shell("login", "squeue --noheader"))


def train(directory, *overrides, **described):
    """With no hydra.run.dir: where all ranks write is part of the test."""
    words = arguments(directory, "topology=slurm", *overrides, **described)
    return [*TRAIN, *(word for word in words if not word.startswith("hydra.run.dir"))]


def the_run(directory):
    (run,) = wait_until(lambda: [path.parent for path in directory.glob("outputs/**/.hydra")])
    return run


def await_completion(cluster):
    """`sbatch --wait` would look only after 2, 10 and 42 seconds."""
    wait_until(lambda: not cluster.shell("login", "squeue --noheader"), 180)
    assert cluster.shell("login", "squeue --noheader --states=all --sort=i --format=%T").split()[-1] == "COMPLETED"


def hosts(run):
    return [worker["host"] for worker in read_json(run, "workers.json")]


def test_from_the_login_node_resuming_a_local_run(login, tmp_path, reference):
    first = reference("trainer.steps=7")
    job = login(*train(tmp_path, "partition=4way", f"trainer.resume={first}", "topology.time=10", "topology.queue=cpu"))
    assert job.finish().err == ""
    assert all(words in job.out for words in ("Submitted job", "RUNNING", "step 20/20", "Completed"))
    assert "\x1b" not in job.out  # a progress bar would fill the output file with escape codes
    run = the_run(tmp_path)
    assert hosts(run) == NODES
    assert losses(run) == pytest.approx(losses(reference())[7:], abs=1e-5)
    assert weights(run).keys() == weights(reference()).keys()


@pytest.mark.long
@pytest.mark.parametrize(
    ("launcher", "overrides", "expected"),
    [
        ("sbatch -N2 -c2 --wrap", ["trainer.threads=null"], NODES[:2]),
        ("salloc -N4 sh -c", ["backend.ports=53550-53559", "topology.key_file=key"], NODES[:2]),
        ("srun -N2 -n3 sh -c", ["partition.stages=3", "backend=gloo"], ["C1-01", "C1-01", "C1-02"]),
        ("srun -n2 -m arbitrary -w C2-02,C1-02 sh -c", [], ["C2-02", "C1-02"]),
        ("salloc -N4 srun -N2 -n2 --relative=2 sh -c", [], NODES[2:]),
        ("salloc -N1 -w C2-01 : -N1 -w C1-01 sh -c", [], ["C2-01", "C1-01"]),
    ],
    ids=["sbatch", "salloc", "uneven srun", "rank 0 elsewhere", "some nodes", "heterogeneous"],
)
def test_every_way_in(login, cluster, tmp_path, reference, launcher, overrides, expected):
    login(*launcher.split(), shlex.join(train(tmp_path, *overrides))).finish()
    await_completion(cluster)
    run = the_run(tmp_path)
    assert hosts(run) == expected
    assert_same_run(run, reference())
    if "-c2" in launcher:
        assert "2 threads" in (run / "logs" / "worker-1.log").read_text()


@pytest.mark.long
@pytest.mark.parametrize("backend", ["rpc", "grpc"])
def test_replicas_survive_a_kill_and_resume_as_four_stages(login, cluster, tmp_path, backend):
    settings = [f"backend={backend}", "trainer.checkpoint_every=6"]
    job = login(*train(tmp_path, "partition.replicas=2", *settings, model=gated(tmp_path)))
    job.await_steps(run := the_run(tmp_path), 14)
    cluster.signal("KILL", read_json(run, "workers.json")[2]["pid"])
    release_after("Restarting", run, tmp_path)
    job.finish()
    assert hosts(run) == NODES and read_json(run, "summary.json")["restarts"] == 1
    expected_losses, expected_weights = train_plainly(compose(tmp_path))
    assert losses(run) == pytest.approx(expected_losses, abs=1e-4)

    resume = f"trainer.resume={run}/checkpoints/step-00000012"
    login(*train(tmp_path, "partition=4way", resume, *settings), "hydra.run.dir=resumed").finish()
    for finished in (run, tmp_path / "resumed"):
        torch.testing.assert_close(weights(finished), dict(expected_weights), atol=1e-4, rtol=1e-4)


def test_a_wrong_task_count_is_refused_with_both_numbers(login, tmp_path):
    error = login("srun", "-n3", *train(tmp_path, "partition=4way")).finish(None).err
    assert "3 tasks, but the partition has 4 workers" in error


@pytest.mark.long
def test_a_sweep_runs_side_by_side_on_shared_nodes(login, cluster, tmp_path, reference):
    words = train(tmp_path, "seed=0,1", "topology.sbatch_flags=['-w C1-01,C1-02']", model=gated(tmp_path))
    sweep = login(*words[:2], "-m", *words[2:], "hydra.sweep.dir=sweep")
    for job in "01":
        sweep.await_steps(tmp_path / "sweep" / job, 7)
    (tmp_path / "open").touch()
    assert "samples/s" in sweep.finish().out and "Launching 2 jobs\n" in sweep.out
    with (tmp_path / "sweep" / "sweep.csv").open() as stream:
        assert [row["status"] for row in csv.DictReader(stream)] == ["completed"] * 2
    assert hosts(tmp_path / "sweep" / "0") == hosts(tmp_path / "sweep" / "1")
    assert_same_run(tmp_path / "sweep" / "0", reference())
    assert_same_run(tmp_path / "sweep" / "1", reference("seed=1"))


def held_job(login, tmp_path, *overrides):
    job = login(*train(tmp_path, *overrides, model=gated(tmp_path)))
    job.await_steps(run := the_run(tmp_path), 7)
    return job, run, (run / "slurm-job-id").read_text().strip()


def release_after(words, run, tmp_path):
    wait_until(lambda: words in (run / "logs" / "slurm.out").read_text(), what=words)
    (tmp_path / "open").touch()


@pytest.mark.long
@pytest.mark.cold_start
def test_a_signalled_job_saves_requeues_and_finishes(login, cluster, tmp_path, reference):
    job, run, job_id = held_job(login, tmp_path)
    cluster.shell("login", f"scancel --signal=USR1 {job_id}")
    release_after("finishing the step", run, tmp_path)
    assert "Requeueing" in job.finish().out and re.search(r"Starting from step \d", job.out)
    assert_same_run(run, reference())


@pytest.mark.long
@pytest.mark.cold_start
def test_ctrl_c_cancels_the_job_which_saves_and_is_not_requeued(login, cluster, tmp_path):
    job, run, job_id = held_job(login, tmp_path)
    (follower,) = [each for each in job.family() if TRAIN[1] in each.cmdline()[:2]]
    follower.send_signal(signal.SIGINT)
    release_after("finishing the step", run, tmp_path)
    job.finish(130)
    assert "CANCELLED" in cluster.shell("login", f"scontrol show job {job_id}")
    assert (run / "checkpoints" / f"step-{steps_done(run):08d}").exists()


@pytest.mark.long
def test_a_task_that_dies_is_started_again(login, cluster, tmp_path, reference):
    job, run, _ = held_job(login, tmp_path, "trainer.checkpoint_every=3")
    tasks = [each for each in cluster.processes("slurm_task") if each.environ().get("SLURM_STEP_ID")]
    next(task for task in tasks if task.environ()["SLURM_PROCID"] == "1").kill()
    release_after("Restarting", run, tmp_path)
    assert "was lost: its connection closed" in job.finish().out  # so it did not wait for timeouts.heartbeat
    assert read_json(run, "summary.json")["restarts"] == 1
    assert_same_run(run, reference())


@pytest.mark.long
def test_refusals_failures_and_not_waiting(login, cluster, tmp_path):
    assert "topology.queue" in login(*train(tmp_path, "topology.queue=nowhere")).finish(1).err
    assert "ended as FAILED" in login(*train(tmp_path, "topology.setup=['false']")).finish(1).err
    assert (
        "Submitted" in login(*train(tmp_path, "topology.wait=false", "topology.sbatch_flags=['--hold']")).finish().out
    )
    assert "JobHeld" in cluster.shell("login", "squeue --noheader")


@pytest.mark.long
def test_refusals_name_the_request(login, tmp_path):
    assert "topology.time in minutes" in login(*train(tmp_path, "topology.time=2h")).finish(1).err
    assert "Check topology.gpus" in login(*train(tmp_path, "topology.gpus=1")).finish(1).err
    too_wide = login(*train(tmp_path, "partition=8way"))
    wait_until(lambda: "set topology.nodes" in too_wide.err, what="advice on a job that cannot start")


@pytest.mark.long
def test_a_dry_run_writes_a_script_that_keeps_odd_names_as_text(login, cluster, tmp_path, reference):
    odd = "it's 100% $(touch oops) #1"
    dry = login(*train(tmp_path, "topology.dry_run=true", "partition=single"), f'hydra.run.dir="{odd}"').finish()
    assert shlex.split(dry.out.rpartition("To submit it: ")[2]) == ["sbatch", f"{odd}/job.sbatch"]
    assert not cluster.shell("login", "squeue --noheader")
    login("sbatch", tmp_path / odd / "job.sbatch").finish()
    await_completion(cluster)
    assert_same_run(tmp_path / odd, reference())
    assert "Completed" in (tmp_path / odd / "logs" / "slurm.out").read_text() and not (tmp_path / "oops").exists()


@pytest.mark.long
def test_an_arrays_last_task_requeues_only_itself(login, cluster, tmp_path, reference):
    command = shlex.join(train(tmp_path, "partition=single", model=gated(tmp_path)))
    script = f'if [ "$SLURM_ARRAY_TASK_ID" = 2 ]; then exec {command}; else echo >>others; fi'
    array = login("sbatch", "--parsable", "--requeue", "--array=1-2", "-o", "out-%a", "--wrap", script).finish().out
    run, output = the_run(tmp_path), tmp_path / "out-2"
    wait_until(lambda: steps_done(run) >= 7)
    cluster.shell("login", f"scancel --signal=USR1 {array.strip()}_2")
    wait_until(lambda: "finishing the step" in output.read_text())
    (tmp_path / "open").touch()
    wait_until(lambda: not cluster.shell("login", "squeue --noheader"), 300)
    assert (tmp_path / "others").read_text() == "\n"
    assert_same_run(run, reference())


@pytest.mark.long
@pytest.mark.cold_start
def test_a_job_that_is_preempted_with_a_grace_time_saves_and_comes_back(login, cluster, tmp_path, reference):
    job, run, _ = held_job(login, tmp_path, "topology.queue=spare")
    cluster.shell("login", "sbatch -p cpu -N4 -n8 -o /dev/null --wrap true")
    release_after("SIGTERM: finishing the step", run, tmp_path)
    assert "Requeueing" in job.finish(seconds=300).out
    assert_same_run(run, reference())


@pytest.mark.long
@pytest.mark.cold_start
def test_a_warning_before_the_first_step_ends_the_job(login, cluster, tmp_path):
    data = small_data(train={"_target_": "support.setbacks.never_opens", "mark": str(tmp_path / "opening")})
    job = login(*train(tmp_path, "partition=single", data=data))
    wait_until((tmp_path / "opening").exists)
    cluster.shell("login", f"scancel --signal=USR1 {(the_run(tmp_path) / 'slurm-job-id').read_text()}")
    assert "topology.warn_before=120" in job.finish(1).out and "Requeueing" not in job.out


@pytest.mark.long
def test_a_queued_job_keeps_its_requests_its_directory_and_its_place(login, cluster, tmp_path):
    words = [*train(tmp_path, "topology.queue=cpu", "topology.sbatch_flags=['--hold','--comment=two words']")]
    words += ["hydra.run.dir=run"]
    job = login("env", "SBATCH_PARTITION=spare", "SBATCH_TIMELIMIT=7", *words)
    wait_until(lambda: "JobHeld" in job.out or job.process.poll() is not None)
    (follower,) = [each for each in job.family() if TRAIN[1] in each.cmdline()[:2]]
    follower.send_signal(signal.SIGHUP)
    job.finish(None)
    assert cluster.shell("login", "squeue --noheader --format=%P,%l,%k,%T") == "cpu,7:00,two words,PENDING\n"
    frozen = (tmp_path / "run" / "job.json").read_bytes()
    for second in (words, [*TRAIN, *arguments(tmp_path)]):
        assert "is in use by Slurm job" in login(*second).finish(1).err
    assert (tmp_path / "run" / "job.json").read_bytes() == frozen and not (tmp_path / "run" / "summary.json").exists()


def test_the_script(tmp_path):
    overrides = ["time='1:00:00'", "account=lab", "memory=4G", "cpus=2", "gpus=1", "setup=['module load x']"]
    overrides += ["sbatch_flags=['--comment=two words']"]
    spec = make_spec(compose(tmp_path, "topology=slurm", *(f"topology.{word}" for word in overrides)))
    script = batch_script(spec, tmp_path, ["python", "a b"])
    assert re.findall("#SBATCH (.*)", script) == [
        *("--job-name=stagewise", "--nodes=2", "--ntasks=2", "--time=1:00:00", "--account=lab", "--mem=4G"),
        *("--cpus-per-task=2", "--gpus-per-task=1", f"--output={tmp_path}/logs/slurm.out", "--open-mode=append"),
        *("--signal=USR1@120", "--requeue", "'--comment=two words'"),
    ]
    assert script.index("module load x") < script.index("exec python 'a b'")
    with pytest.raises(StagewiseError, match=r"topology\.account.*line break"):
        batch_script(make_spec(compose(tmp_path, "topology=slurm", 'topology.account="a\nb"')), tmp_path, [])


@st.composite
def ranges(draw):
    first, width = draw(st.integers(0, 105)), draw(st.integers(1, 4))
    return f"{first:0{width}d}" + draw(st.sampled_from(["", f"-{first + 2:0{width}d}"]))


brackets = st.lists(ranges(), min_size=1, max_size=3).map(lambda parts: f"[{','.join(parts)}]")
stems = st.sampled_from(["n", "gpu-", "C1-", "r2n", "a.b"])
entries = st.lists(st.tuples(stems, brackets).map("".join), min_size=1, max_size=2).map("".join) | stems.map(
    "{}7".format
)


@settings(max_examples=60)
@given(st.lists(entries, min_size=1, max_size=3).map(",".join))
def test_node_lists_read_as_scontrol_reads_them(tmp_path_factory, text):
    need_programs("scontrol")
    conf = tmp_path_factory.getbasetemp() / "slurm.conf"
    conf.write_text("ClusterName=test\nSlurmctldHost=localhost\n")
    shown = subprocess.run(["scontrol", "show", "hostnames", text], env={"SLURM_CONF": str(conf)}, capture_output=True)
    assert expand_nodes(text) == shown.stdout.decode().split()


def test_node_lists_with_suffixes_and_limits():
    assert expand_nodes("gpu[08-10]-ib,login") == ["gpu08-ib", "gpu09-ib", "gpu10-ib", "login"]
    for text in ("n[1-99999999999]", "n[1-", "n[a]"):
        with pytest.raises(StagewiseError):
            expand_nodes(text)
