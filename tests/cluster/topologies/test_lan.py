"""topology=manual and torchrun, on hosts whose own names resolve to 127.0.1.1, beside docker0 and a VPN route."""

import sys

import pytest

from support.hosts import raised
from support.needs import long
from support.oracle import assert_same_run
from support.runs import TRAIN, arguments, gated, read_json, wait_until

NAMES = ["n1", "n2", "n3", "n4"]
INTERFACES = ["eno2", "enp2s0", "ib0", "eth1"]
CLOSE_PORTS = (
    "nft 'add table ip t; add chain ip t in {{ type filter hook input priority 0; }}; "
    "add rule ip t in iifname != lo tcp dport != {{ {} }} tcp flags == syn drop'"
)


@pytest.fixture
def lan():
    with raised("lan") as hosts:
        yield hosts


@pytest.fixture
def manual(lan, start, tmp_path):
    """Starts one rank in a directory of its own."""

    def manual(rank, *overrides, host=None, model=None, environment=None, prefix=()):
        home = tmp_path / f"home{rank}{host or ''}"
        home.mkdir(exist_ok=True)
        rendezvous = [
            "topology=manual",
            "topology.master=n1",
            f"topology.rank={rank}",
            f"topology.key_file={tmp_path}/key",
        ]
        words = arguments(home, *rendezvous, *overrides, model=model)
        return start(*lan.on(host or NAMES[rank], *prefix, *TRAIN, *words), directory=home, environment=environment)

    return manual


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "home0" / "run"


def addresses(run_dir):
    return [(worker["host"], worker["interface"], worker["address"]) for worker in read_json(run_dir, "workers.json")]


FOUR_SEATS = [(NAMES[n], INTERFACES[n], f"10.77.0.{n + 1}") for n in range(4)]


@pytest.mark.parametrize("backend", ["rpc", long("gloo")])
def test_four_hosts_in_any_order_bind_only_their_interface(lan, manual, tmp_path, run_dir, reference, backend):
    ranks = [manual(rank, "partition=4way", f"backend={backend}", model=gated(tmp_path)) for rank in (2, 3, 0, 1)]
    ranks[2].await_steps(run_dir, 7)
    bound = [{address for address, _ in lan.listening(host)} for host in NAMES]
    (tmp_path / "open").touch()
    assert [rank.finish().err for rank in ranks] == [""] * 4
    assert addresses(run_dir) == FOUR_SEATS and bound == [{own_address[2]} for own_address in FOUR_SEATS]
    assert "the route to 10.77.0.1" in (run_dir / "logs" / "worker-3.log").read_text()
    assert not (tmp_path / "home1" / "run" / "checkpoints").exists()
    assert_same_run(run_dir, reference())


@pytest.mark.long
def test_replicas_on_hosts_with_clocks_of_their_own(lan, manual, run_dir, reference):
    settings = ["partition=single", "partition.replicas=2"]
    ranks = [manual(0, *settings), manual(1, *settings, prefix=["unshare", "--time", "--monotonic=5000", "--fork"])]
    assert [rank.finish().err for rank in ranks] == ["", ""]
    assert_same_run(run_dir, reference())
    spans = [event for event in read_json(run_dir, "trace.json")["traceEvents"] if event["ph"] == "X"]
    first, second = ([span["ts"] for span in spans if span["tid"] == tid] for tid in (1, 2))
    assert min(first) < min(second) < max(first)


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "rendezvous", "partition"),
    [("rpc", "static", "partition=4way"), ("gloo", "c10d", "partition.replicas=2")],
)
def test_torchrun(lan, start, tmp_path, reference, backend, rendezvous, partition):
    words = arguments(tmp_path, "topology=torchrun", partition, f"backend={backend}")
    nodes = []
    for number, host in enumerate(NAMES[:2]):
        static = ["--master-addr=n1", f"--node-rank={number}"]
        flags = static if rendezvous == "static" else ["--rdzv-backend=c10d", "--rdzv-endpoint=n1:29400"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", *flags]
        nodes.append(start(*lan.on(host, *torchrun, TRAIN[1], *words)))
    for node in nodes:
        node.finish()
    assert sorted(addresses(tmp_path / "run")) == sorted(FOUR_SEATS[:2] * 2)
    assert_same_run(tmp_path / "run", reference())


@pytest.mark.long
@pytest.mark.parametrize("backend", ["rpc", "gloo", "grpc"])
def test_an_ipv6_only_host_beside_a_dual_stack_one(lan, manual, run_dir, reference, backend):
    lan.shell("n1", "ip addr add fd77::1/64 dev eno2 nodad; : >/etc/hosts")
    lan.shell("n2", "ip addr add fd77::2/64 dev enp2s0 nodad; ip -4 addr flush enp2s0; echo fd77::1 n1 >/etc/hosts")
    ranks = [manual(rank, f"backend={backend}") for rank in (0, 1)]
    if backend == "rpc":
        assert all("family mismatch" in rank.finish(1).err and "backend=gloo" in rank.err for rank in ranks)
        lan.shell("n1", "ip -4 addr flush eno2")
        ranks = [manual(rank, f"backend={backend}") for rank in (0, 1)]
    assert [rank.finish().err for rank in ranks] == ["", ""]
    assert [own_address[2] for own_address in addresses(run_dir)] == ["fd77::1", "fd77::2"]
    assert_same_run(run_dir, reference())


@pytest.mark.long
def test_a_setting_wins_over_the_environment_and_that_over_the_route(manual, run_dir):
    wrong = {"GLOO_SOCKET_IFNAME": "vpn0"}
    ranks = [manual(0, "interface.subnet=10.77.0.0/24", environment=wrong), manual(1, environment=wrong)]
    for rank in ranks:
        assert (
            "cannot reach worker 1 on n2 at 10.66.1.2" in rank.finish(1).err and "GLOO_SOCKET_IFNAME=vpn0" in rank.err
        )
    assert "eno2, 10.77.0.1: interface.subnet" in ranks[0].out


@pytest.mark.long
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["optimizer.lr=0.1", "seed=3"], ["optimizer.lr: 0.1 there, 0.05 on worker 0", "seed: 3"]),
        (["interface=named", "interface.name=eth9"], ["interface.name=eth9", "enp2s0 (10.77.0.2)", "docker0"]),
    ],
)
def test_a_hosts_mistake_is_told_on_both(manual, overrides, words):
    for rank in [manual(0), manual(1, *overrides)]:
        assert [word for word in words if word not in rank.finish(1).err] == []


def test_another_version_is_refused(manual, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import stagewise.version\nstagewise.version.VERSION = '0.0.1'\n")
    for rank in [manual(0), manual(1, environment={"PYTHONPATH": str(tmp_path)})]:
        assert "runs stagewise 0.0.1" in rank.finish(1).err


@pytest.mark.long
def test_a_host_that_never_starts_is_named_on_every_host(manual):
    ranks = [manual(rank, "partition.stages=3", "timeouts.join=5") for rank in (0, 2)]
    assert "worker 1 did not join within 5 s (timeouts.join)" in ranks[0].finish(1).err
    assert "Waiting for worker" in ranks[0].out and "timeouts.join" in ranks[1].finish(1).err


@pytest.mark.long
@pytest.mark.parametrize(
    ("master", "setup", "words"),
    [
        ("n9", "true", ["does not resolve", "topology.master=ADDRESS"]),
        ("n1", "true", ["refused", "Start rank 0", "timeouts.join"]),
        ("n1", CLOSE_PORTS.format(22), ["filtered", "backend.ports"]),
        ("'fd77::1'", "true", ["family mismatch"]),
    ],
    ids=["unresolved", "refused", "filtered", "family"],
)
def test_doctor_says_why_the_master_is_out_of_reach(lan, manual, master, setup, words):
    lan.shell("n1", setup)
    error = manual(1, "action=doctor", f"topology.master={master}", "timeouts.join=1").finish(1).err
    assert [word for word in words if word not in error] == []


@pytest.mark.long
def test_closed_ports_are_diagnosed_and_the_suggested_range_works(lan, manual, tmp_path, run_dir, reference):
    for host in NAMES[:3]:
        lan.shell(host, CLOSE_PORTS.format("29450, 53550-53559"))
    doctors = [manual(rank, "action=doctor") for rank in (0, 1)]
    assert all("open: backend.ports=53550-53559" in doctor.finish(1).err for doctor in doctors)
    assert "no: there was no answer" in doctors[0].out

    overrides = ["partition.stages=3", "backend.ports=53550-53559"]
    ranks = [manual(rank, *overrides, model=gated(tmp_path)) for rank in range(3)]
    ranks[0].await_steps(run_dir, 7)
    ports = {port for host in NAMES for _, port in lan.listening(host)}
    (tmp_path / "open").touch()
    assert [rank.finish().err for rank in ranks] == [""] * 3
    assert ports and ports <= set(range(53550, 53560))
    assert_same_run(run_dir, reference())


@pytest.mark.long
def test_a_public_address_needs_an_opt_in(lan, manual, run_dir):
    # These stay inside the namespaces, which have no route out.
    lan.shell("n1", "ip addr flush eno2; ip addr add 192.88.98.1/24 dev eno2")
    lan.shell("n2", "ip addr flush enp2s0; ip addr add 192.88.98.2/24 dev enp2s0; echo 192.88.98.1 n1 >/etc/hosts")
    assert "interface.allow_public=true" in manual(1, "backend=rpc").finish(1).err
    for rank in [manual(rank, "interface.allow_public=true", "backend=gloo") for rank in (0, 1)]:
        rank.finish()
    assert addresses(run_dir)[1][2] == "192.88.98.2"


FAULTS = {
    "killed": (lambda lan, pid: lan.signal("KILL", pid), ["worker 2 on n3 was killed"] * 3),
    "stopped": (lambda lan, pid: lan.signal("STOP", pid), ["worker 2 on n3 froze"] * 3),
    "cut off": (lambda lan, _: lan.shell("n3", "ip link set ib0 down"), ["worker 2 on n3"] * 2 + ["worker 0 on n1"]),
    "cut from one peer": (lambda lan, _: lan.shell("n3", "ip route add blackhole 10.77.0.2"), ["lost its link to"] * 3),
}


@pytest.mark.parametrize(
    ("fault", "backend"),
    [
        *((long if fault != "killed" else pytest.param)(fault, "grpc") for fault in FAULTS),
        long("cut from one peer", "rpc"),
    ],
)
def test_a_fault_ends_the_run_on_every_host(lan, manual, tmp_path, run_dir, fault, backend):
    overrides = [f"backend={backend}", "partition.stages=3", "trainer.max_restarts=0", "timeouts.heartbeat=4"]
    ranks = [manual(rank, *overrides, model=gated(tmp_path)) for rank in range(3)]
    ranks[0].await_steps(run_dir, 7)
    inflict, expected = FAULTS[fault]
    inflict(lan, read_json(run_dir, "workers.json")[2]["pid"])
    for rank, words in zip(ranks, expected, strict=True):
        assert words in rank.finish(1).err
    wait_until(lambda: not lan.processes("stagewise"))


@pytest.mark.long
def test_a_run_outlives_a_cut_cable_with_no_shared_disk(lan, manual, tmp_path, run_dir, reference):
    overrides = ["timeouts.heartbeat=4", "trainer.checkpoint_every=3"]
    ranks = [manual(rank, *overrides, model=gated(tmp_path)) for rank in range(2)]
    ranks[0].await_steps(run_dir, 7)
    wait_until((run_dir / "checkpoints" / "step-00000006").exists)
    lan.shell("n2", "ip link set enp2s0 down")
    wait_until(lambda: "Restarting" in ranks[0].err and "join again" in ranks[1].err)
    (tmp_path / "open").touch()
    lan.shell("n2", "ip link set enp2s0 up")
    for rank in ranks:
        rank.finish()
    assert "Starting from step 6" in ranks[0].out
    assert_same_run(run_dir, reference())


@pytest.mark.long
def test_a_run_goes_on_without_a_host_that_stays_away(lan, manual, tmp_path, run_dir, reference):
    overrides = ["partition.stages=3", "timeouts.heartbeat=4", "timeouts.rejoin=1", "trainer.checkpoint_every=3"]
    ranks = [manual(rank, *overrides, model=gated(tmp_path)) for rank in range(3)]
    ranks[0].await_steps(run_dir, 7)
    wait_until((run_dir / "checkpoints" / "step-00000006").exists)
    lan.shell("n2", "ip link set enp2s0 down")
    ranks[0].await_steps(run_dir, 13)
    lan.shell("n2", "ip link set enp2s0 up")
    assert "gone on without worker 1" in ranks[1].finish(1).err
    (tmp_path / "open").touch()
    assert "n2 did not come back" in ranks[0].finish().err and "cut anew" in ranks[2].finish().out
    assert addresses(run_dir) == [FOUR_SEATS[0], FOUR_SEATS[2]]
    assert_same_run(run_dir, reference())
