"""With no key typed, a run needs no set-up on any topology, and none of its sockets answers a stranger."""

import sys

import pytest

from support.hosts import raised
from support.oracle import assert_same_run
from support.runs import ROOT, TRAIN, arguments, gated, read_json, wait_until
from support.ssh import Lab

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
NOT_OURS = ('"sshd"', '"slurmd"', '"slurmctld"', '"slurmstepd"', '"munged"', '"srun"', ":29500 ")  # torchrun's store
REPLICAS = "partition.replicas=2"


def sockets(hosts, host):
    """The kind and the endpoint of each socket that the run listens on there."""
    lines = hosts.shell(host, "ss -Hlnp --tcp --udp --unix").splitlines()
    return [(line.split()[0], line.split()[4]) for line in lines if not any(word in line for word in NOT_OURS)]


def open_to_strangers(hosts, names):
    """Returns the sockets that are, and the number of all."""
    found, count = [], 0
    for host in names:
        listening = sockets(hosts, host)
        ports = [endpoint for kind, endpoint in listening if kind == "tcp"]
        knock = f"{sys.executable} {ROOT}/tests/support/stranger.py " + " ".join(f"'{port}'" for port in ports)
        found += [endpoint for kind, endpoint in listening if kind != "tcp"]
        found += hosts.shell(host, knock).split() if ports else []
        count += len(listening)
    return found, count


def assert_closed(hosts, names, commands, run_dir, tmp_path, reference):
    """Returns the number of sockets that the run listened on."""
    commands[0].await_steps(run_dir, 7)
    found, count = open_to_strangers(hosts, names)
    assert not list(run_dir.glob(".key*"))
    (tmp_path / "open").touch()
    for command in commands:
        command.finish()
    assert found == [] and read_json(run_dir, "summary.json")["restarts"] == 0
    assert_same_run(run_dir, reference())
    return count


@pytest.fixture
def lan():
    with raised("lan") as hosts:
        yield hosts


def test_a_local_run_listens_nowhere(lan, start, tmp_path, reference):
    run = start(*lan.on("n1", *TRAIN, *arguments(tmp_path, REPLICAS, model=gated(tmp_path))))
    assert assert_closed(lan, ["n1"], [run], tmp_path / "run", tmp_path, reference) == 0


@pytest.mark.long
def test_the_stranger_does_get_into_an_rpc_run(lan, start, tmp_path):
    run = start(*lan.on("n1", *TRAIN, *arguments(tmp_path, "backend=rpc", model=gated(tmp_path))))
    run.await_steps(tmp_path / "run", 7)
    assert len(open_to_strangers(lan, ["n1"])[0]) >= 2
    (tmp_path / "open").touch()
    run.process.wait()


@pytest.mark.cold_start
def test_by_hand_with_a_shared_home(lan, start, tmp_path, reference):
    words = arguments(tmp_path, "topology=manual", "topology.master=n1", model=gated(tmp_path))
    ranks = [
        start(*lan.on(host, *TRAIN, *words, f"topology.rank={rank}"), environment={"HOME": str(tmp_path)})
        for rank, host in enumerate(["n1", "n2"])
    ]
    assert assert_closed(lan, ["n1", "n2"], ranks, tmp_path / "run", tmp_path, reference) >= 2


@pytest.mark.long
def test_by_hand_without_the_key_says_how_to_copy_it(lan, start, tmp_path):
    words = arguments(tmp_path, "topology=manual", "topology.master=n1")
    ranks = [
        start(*lan.on(host, *TRAIN, *words, f"topology.rank={rank}"), environment={"HOME": str(tmp_path / host)})
        for rank, host in enumerate(["n1", "n2"])
    ]
    assert "scp HOST:.stagewise/key" in ranks[1].finish(1).err and "Copy it to each host" in ranks[0].out


@pytest.mark.long
@pytest.mark.parametrize("homes", [("shared", "shared"), ("one", "other"), ("/proc/none", "/proc/none")], ids=str)
def test_torchrun(lan, start, tmp_path, reference, homes):
    words, nodes = arguments(tmp_path, "topology=torchrun", REPLICAS, model=gated(tmp_path)), []
    for number, host in enumerate(["n1", "n2"]):
        flags = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=n1", f"--node-rank={number}"]
        home = {"HOME": str(tmp_path / homes[number])}
        nodes.append(start(*lan.on(host, *TORCHRUN, *flags, TRAIN[1], *words), environment=home))
    assert assert_closed(lan, ["n1", "n2"], nodes, tmp_path / "run", tmp_path, reference) >= 2
    assert not lan.processes("key_exchange")


@pytest.mark.long
def test_slurm_with_no_home_folder(start, tmp_path, reference):
    words = arguments(tmp_path, "topology=slurm", "topology.nodes=2", REPLICAS, model=gated(tmp_path))
    with raised("slurm") as cluster:
        job = start(*cluster.on("login", *TRAIN, *words), environment={"HOME": "/proc/none"})
        nodes = ["C1-01", "C1-02", "login"]
        assert assert_closed(cluster, nodes, [job], tmp_path / "run", tmp_path, reference) >= 2


@pytest.mark.long
@pytest.mark.parametrize(
    "overrides",
    [["partition.stages=3", "interface=loopback"], [REPLICAS, "topology.allow_raw_input=true"]],
    ids=["inside ssh", "replicas"],
)
def test_ssh(lan, start, tmp_path, reference, overrides):
    lab = Lab(lan, start, tmp_path)
    lab.serve("n2", "n3")
    run = lab.train("n2,n3", *overrides, model=gated(tmp_path))
    assert assert_closed(lan, ["n1", "n2", "n3"], [run], lab.run_dir, tmp_path, reference) >= 2


@pytest.mark.long
def test_cloud(lan, start, tmp_path, reference):
    home = {"HOME": str(tmp_path)}
    server = start(*lan.on("n2", *TRAIN, "action=serve"), environment=home)
    wait_until(lambda: "topology=cloud" in server.out)
    words = arguments(tmp_path, "topology=cloud", "topology.hosts=[n2]", "partition.stages=3", model=gated(tmp_path))
    run = start(*lan.on("n1", *TRAIN, *words), environment=home)
    assert assert_closed(lan, ["n1", "n2"], [run], tmp_path / "run", tmp_path, reference) >= 2
