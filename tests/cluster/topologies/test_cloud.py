"""topology=cloud: a laptop behind a home router, and a VM of which one port is open."""

import getpass
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import stagewise
from stagewise import StagewiseError
from stagewise.net.keys import create_key_file

from support.datasets import vectors
from support.hosts import raised
from support.needs import need_programs
from support.oracle import assert_same_run
from support.runs import (
    BIN,
    ROOT,
    TRAIN,
    arguments,
    compose,
    dataset,
    gated,
    layer,
    losses,
    read_json,
    small_data,
    small_model,
    wait_until,
    weights,
)

VM = "10.99.0.2"


class Cloud:
    def __init__(self, hosts, start, directory):
        self.hosts, self._start, self.directory = hosts, start, directory
        self.home, self.key = directory / "laptop", directory / "key"
        self.run_dir = self.home / "run"
        self.home.mkdir()
        (directory / "vm").mkdir()

    def serve(self, *overrides, environment=None):
        """The laptop's directory is hidden from the VM."""
        hide = ["sh", "-c", f'mount -t tmpfs tmpfs {self.home} && exec "$@"', "-"]
        words = self.hosts.on("vm", *hide, *TRAIN, "action=serve", f"topology.key_file={self.key}", *overrides)
        server = self._start(*words, directory=self.directory / "vm", environment=environment)
        wait_until(lambda: "topology=cloud" in server.out or server.process.poll() is not None)
        return server

    def open_ssh(self):
        """Starts sshd on the VM, where scp finds the VM's directory. Returns the options for a client."""
        need_programs("ssh", "scp", "sshd", "ssh-keygen")
        identity = self.directory / "identity"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", identity], check=True)
        self.hosts.shell("vm", "mkdir -p /run/sshd")
        settings = [f"-oAuthorizedKeysFile={identity}.pub", "-oStrictModes=no", "-oPidFile=none", "-oUsePAM=yes"]
        settings.append(f"-oSubsystem=sftp internal-sftp -d {self.directory / 'vm'}")
        self._start(*self.hosts.on("vm", shutil.which("sshd"), "-D", "-f", "/dev/null", "-h", identity, *settings))
        wait_until(lambda: 22 in dict(map(reversed, self.hosts.listening("vm"))))
        return ["-F/dev/null", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", f"-i{identity}"]

    def train(self, *overrides, flags=(), **described):
        cloud = ["topology=cloud", f"topology.hosts=[{VM}]", f"topology.key_file={self.key}"]
        words = arguments(self.home, *cloud, *overrides, **described)
        return self._start(*self.hosts.on("laptop", *TRAIN, *flags, *words), directory=self.home)


@pytest.fixture
def cloud(start, tmp_path):
    with raised("nat", OPEN="50051,50052,22") as hosts:
        yield Cloud(hosts, start, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize(
    ("link", "suggestion"),
    [({"DELAY_MS": "200"}, "data.batch_size=24"), ({"RATE": "4mbit"}, "backend.compression=int8")],
)
def test_the_verdict_names_a_slow_link(start, tmp_path, link, suggestion):
    width = 8192 if "RATE" in link else 16
    layers = {"first": layer("Linear", 8, width), "norm": layer("LayerNorm", width), "head": layer("Linear", width, 4)}
    with raised("nat", **link) as hosts:
        cloud = Cloud(hosts, start, tmp_path)
        cloud.serve()
        cloud.train("trainer.steps=5", model={"layers": layers}).finish()
    summary = read_json(cloud.run_dir, "summary.json")
    assert re.match(rf"The link between worker 0 on laptop and worker 1 on {VM} holds", summary["verdict"])
    assert summary["suggestion"] == [suggestion]


def python_of(command):
    return next(each for each in command.family() if TRAIN[1] in each.cmdline()[:2])


@pytest.mark.long
def test_a_sweep_of_partitions_with_data_that_the_vm_cannot_read(cloud, reference):
    server = cloud.serve()
    assert cloud.key.stat().st_mode & 0o777 == 0o600 and "scp" in server.out
    torch.save(vectors().tensors, cloud.home / "data.pt")
    data = small_data(train=dataset("from_file", path=str(cloud.home / "data.pt")))
    sweep = cloud.train("partition=2way,4way,ushape", "hydra.sweep.dir=sweep", flags=["-m"], data=data).finish()
    assert sweep.err == "" and sweep.out.count("What leaves this machine") == 3 and sweep.out.count("labels: none") == 3
    for job in "012":
        assert_same_run(cloud.home / "sweep" / job, reference())
    assert "layers" in (cloud.home / "sweep" / "1" / "logs" / "worker-3.log").read_text()
    secret = cloud.key.read_text().strip()[-64:].encode()
    assert not any(
        secret in file.read_bytes() for file in cloud.directory.rglob("*") if file.is_file() and file != cloud.key
    )


@pytest.mark.long
def test_the_vm_receives_no_input_no_home_weights_and_no_label_unless_allowed(cloud):
    spy = cloud.directory / "received"
    cloud.serve(environment={"PYTHONPATH": f"{ROOT}/tests/support/spy:{ROOT}/tests", "SPY_FILE": str(spy)})
    inputs, labels = vectors().tensors
    cloud.train("topology.allow_raw_input=true").finish()
    received, first = spy.read_bytes(), cloud.home / "first"
    assert labels[:12].numpy().tobytes() in received  # so the recording does work
    assert not any(row.numpy().tobytes()[:8] in received for row in inputs)

    spy.unlink()
    shutil.move(cloud.run_dir, first)
    cloud.train(f"trainer.resume={first}", "trainer.steps=30").finish()
    received = spy.read_bytes()
    assert not any(row.numpy().tobytes()[:8] in received for row in inputs) and b'"int64"' not in received
    on_the_vm = read_json(cloud.run_dir, "workers.json")[1]["layers"]
    for name, tensor in weights(first).items():
        assert (tensor.numpy().tobytes() in received) == (name.rpartition(".")[0] in on_the_vm), name


KNOCK = """
import contextlib, grpc, os, socket, ssl, sys
for _ in range(5):
    with socket.create_connection((sys.argv[1], 50051)) as plain, contextlib.suppress(OSError):
        plain.sendall(os.urandom(20000))
        plain.recv(100)
from stagewise.net.keys import read_key_file
from stagewise.net.tls import Credentials
# It trusts the server, so that only the server's own check can turn it away.
authority, stranger = Credentials(read_key_file(sys.argv[2])).authority, Credentials(b"another key")
for shown in ((), (stranger.private_key, stranger.certificate)):
    tls = grpc.ssl_channel_credentials(authority, *shown)
    channel = grpc.secure_channel(sys.argv[1] + ":50051", tls, [("grpc.ssl_target_name_override", "stagewise")])
    labels = (("to", "control"), ("session", "s"), ("new", "yes"), ("ping", "1"))
    try:
        print(next(channel.stream_stream("/stagewise.v1.Link/Stream")(iter([]), metadata=labels, timeout=20)))
    except grpc.RpcError as error:
        print(error.code().name)
"""


@pytest.mark.long
def test_strangers_are_refused_and_the_next_job_runs(cloud, start, reference):
    server = cloud.serve()
    assert (
        start(*cloud.hosts.on("laptop", sys.executable, "-c", KNOCK, VM, cloud.key)).finish().out.split()
        == ["UNAVAILABLE"] * 2
    )
    create_key_file(str(cloud.home / "wrong"))
    assert "Wrong key" in cloud.train("action=doctor", "topology.key_file=wrong").finish(1).err
    assert "scp" in cloud.train("topology.key_file=absent").finish(1).err
    assert "job has started" not in server.out and server.err == ""

    (cloud.home / "only_here.py").write_text("from torch.nn import Identity\n")
    error = (
        cloud.train("partition.cuts=[norm]", model=small_model(norm={"_target_": "only_here.Identity"})).finish(1).err
    )
    assert f"worker 1 on {VM}" in error and "No module named 'only_here'" in error and "copy the file" in error
    cloud.train().finish()
    assert_same_run(cloud.run_dir, reference())


@pytest.mark.long
def test_doctor_tells_a_closed_port_no_server_and_another_version_apart(cloud):
    (cloud.directory / "sitecustomize.py").write_text("import stagewise.version as v\nv.VERSION = '0.0.1'\n")
    cloud.serve(environment={"PYTHONPATH": str(cloud.directory)})
    for port, words in (
        (50053, "use topology.hosts=[localhost:50053]"),
        (50052, "No server runs there"),
        (50051, "Version mismatch"),
    ):
        assert words in cloud.train("action=doctor", f"topology.port={port}").finish(1).err


@pytest.mark.long
def test_a_cut_and_a_reset_lose_nothing_and_a_second_job_is_told(cloud, tmp_path, reference):
    cloud.serve()
    run = cloud.train("partition=4way", model=gated(tmp_path))
    run.await_steps(cloud.run_dir, 7)
    assert "busy with another job" in cloud.train("hydra.run.dir=second", model=gated(tmp_path)).finish(1).err
    cloud.hosts.shell("home", "ip link set wan down")
    (tmp_path / "open").touch()
    reset = "add table ip r; add chain ip r f { type filter hook forward priority 0; }; "
    reset += "add rule ip r f meta l4proto tcp counter reject with tcp reset"
    wait_until(lambda: "has been silent" in run.out)
    cloud.hosts.shell("home", f"nft '{reset}'; ip link set wan up")
    wait_until(lambda: re.search(r"counter packets [1-9]", cloud.hosts.shell("home", "nft list table ip r")))
    cloud.hosts.shell("home", "nft delete table ip r")
    run.finish()
    assert read_json(cloud.run_dir, "summary.json")["restarts"] == 0
    assert_same_run(cloud.run_dir, reference())


@pytest.mark.long
def test_a_run_waits_for_a_server_that_was_killed(cloud, tmp_path, reference):
    server = cloud.serve()
    run = cloud.train("trainer.checkpoint_every=3", "timeouts.heartbeat=4", model=gated(tmp_path))
    run.await_steps(cloud.run_dir, 7)
    wait_until((cloud.run_dir / "checkpoints" / "step-00000006").exists)
    python_of(server).kill()
    wait_until(lambda: "Waiting up to" in run.out)
    (tmp_path / "open").touch()
    cloud.serve()
    assert "Starting from step 6" in run.finish().out
    assert_same_run(cloud.run_dir, reference())


@pytest.mark.long
def test_a_run_goes_on_without_a_server_that_stays_away(cloud, tmp_path, reference):
    first, _ = cloud.serve(), cloud.serve("topology.port=50052")
    hosts = [f"topology.hosts=[{VM},{VM}:50052]", "topology.peer_addresses=[localhost,localhost:50052]"]
    waits = ["trainer.checkpoint_every=3", "timeouts.heartbeat=4", "timeouts.rejoin=1"]
    run = cloud.train("partition.stages=3", *hosts, *waits, model=gated(tmp_path))
    run.await_steps(cloud.run_dir, 7)
    wait_until((cloud.run_dir / "checkpoints" / "step-00000006").exists)
    python_of(first).kill()
    wait_until(lambda: "Restarting" in run.err)
    (tmp_path / "open").touch()
    assert f"{VM} did not come back" in run.finish().err
    here, there = read_json(cloud.run_dir, "workers.json")
    assert "gate" in here["layers"] and there["host"] == f"{VM}:50052"  # so the labels have stayed here
    assert_same_run(cloud.run_dir, reference())


@pytest.mark.long
def test_the_vm_frees_its_workers_when_the_laptop_is_gone(cloud, tmp_path):
    server = cloud.serve()
    run = cloud.train("timeouts.heartbeat=3", model=gated(tmp_path))
    run.await_steps(cloud.run_dir, 7)
    with_worker = len(server.family())
    python_of(run).kill()
    wait_until(lambda: "workers are freed" in server.out)
    assert len(server.family()) == with_worker - 1
    python_of(server).send_signal(signal.SIGINT)
    server.finish()


@pytest.mark.long
def test_two_servers_one_of_them_through_ssh(cloud, start, tmp_path, reference):
    trust = cloud.open_ssh()
    cloud.serve("interface=loopback", "topology.port=6000")
    cloud.serve("topology.port=50052")
    start(*cloud.hosts.on("laptop", "ssh", *trust, "-N", "-L", "50051:localhost:6000", f"{getpass.getuser()}@{VM}"))
    wait_until(lambda: cloud.hosts.listening("laptop"))
    hosts = [f"topology.hosts=[localhost,{VM}:50052]", "topology.peer_addresses=[localhost:6000,10.88.0.2:50052]"]
    cloud.train("partition=4way", *hosts).finish()
    assert [worker["host"] for worker in read_json(cloud.run_dir, "workers.json")][1:] == ["localhost"] * 2 + [
        f"{VM}:50052"
    ]
    assert_same_run(cloud.run_dir, reference())


@pytest.mark.long
@pytest.mark.cold_start
def test_the_manual_from_a_new_vm_to_a_trained_model(cloud, start, tmp_path):
    page = (ROOT / "docs" / "cloud.md").read_text().replace("USER", getpass.getuser()).replace("ADDRESS", VM)
    on_vm, on_laptop = re.findall(r"(?s)```bash\n(.*?)```", page)[:2]
    shutil.copy(TRAIN[1], cloud.home)

    def shell(host, lines):
        core = sorted(os.sched_getaffinity(0))[0 if host == "vm" else -1]  # or each would take all of this machine's
        words = cloud.hosts.on(host, "taskset", "-c", core, "bash", "-ec", lines)
        environment = {"HOME": str(tmp_path / host), "PATH": f"{BIN}:{os.environ['PATH']}"}
        return start(*words, directory=tmp_path / host, environment=environment)

    server = shell("vm", on_vm.replace("make setup && source .venv/bin/activate", ""))  # these tests run in it
    trusting = f'scp() {{ command scp {shlex.join(cloud.open_ssh())} "$@"; }}\n'
    wait_until(lambda: "topology=cloud" in server.out)
    shell("laptop", trusting + on_laptop).finish()
    (run_dir,) = cloud.home.glob("outputs/*/*")
    assert read_json(run_dir, "workers.json")[1]["host"] == VM and losses(run_dir)[-1] < 0.6 * losses(run_dir)[0]


@pytest.mark.long
def test_a_stale_copy_of_the_users_code_is_refused(cloud, reference):
    """The helper is imported only by a layer on the VM, and the config does not name it."""
    block = "import helper, torch\nclass Act(torch.nn.Module):\n    def forward(self, x): return helper.act(x)\n"
    for home, function in ((cloud.home, "tanh"), (cloud.directory / "vm", "relu")):
        (home / "mylib.py").write_text(block)
        (home / "helper.py").write_text(f"def act(x):\n    return x.{function}()\n")
    cloud.serve()
    settings, model = ["partition.cuts=[act]"], small_model(act={"_target_": "mylib.Act"})
    error = cloud.train(*settings, model=model).finish(1).err
    assert "The module helper differs between worker 0" in error and not weights(cloud.run_dir)
    cloud.train(*settings, "topology.allow_other_code=true", model=model).finish()
    as_windows_saves_it = (cloud.home / "helper.py").read_text().replace("\n", "\r\n").encode("utf-8-sig")
    (cloud.directory / "vm" / "helper.py").write_bytes(as_windows_saves_it)
    cloud.train(*settings, model=model).finish()
    assert_same_run(cloud.run_dir, reference())


def dial_nobody(tmp_path, config):
    """What is sent is decided before the VM is dialled."""
    create_key_file(config.topology.key_file)
    with pytest.raises(StagewiseError) as refusal:
        stagewise.train(config, tmp_path / "run")
    return str(refusal.value)


def nowhere(tmp_path):
    return ["topology=cloud", "topology.hosts=[127.0.0.1:1]", f"topology.key_file={tmp_path}/key"]


RESHAPED = {"layers": {"fold": layer("Unflatten", 1, [2, 4]), "flat": layer("Flatten"), **small_model()["layers"]}}
SKIP = small_model(head=layer("Linear", 16, 8), add=layer("Add", _inputs_=["head", "input"]))
SKIP_INSIDE = {"layers": {**SKIP["layers"], "last": layer("Linear", 8, 4)}}
JOINED = {
    "layers": {
        "first": layer("Linear", 8, 8),
        "join": layer("Join", _inputs_=["first", "input"]),
        "head": layer("Linear", 16, 16),
        "last": layer("Linear", 16, 4),
    }
}
SOFTMAX = small_model(soft=layer("LogSoftmax", 1))


@pytest.mark.parametrize(
    ("model", "overrides", "words"),
    [
        (RESHAPED, ["partition.cuts=[first]"], "raw input.*'flat'.*topology.allow_raw_input=true"),
        (SKIP_INSIDE, ["partition.cuts=[norm,last]", "partition.placement=[0,1,0]"], "raw input.*'input'"),
        (JOINED, ["partition.cuts=[head]"], "raw input.*'join'"),
        (SKIP, [], "No server"),
        (RESHAPED, [], "No server"),
        (SKIP, ["partition=ushape"], "No server"),
        (RESHAPED, ["partition.cuts=[first]", "topology.allow_raw_input=true"], "No server"),
        (
            {**small_model(), "tie": [["block.0.weight", "block.4.weight"]]},
            ["partition.cuts=[block.2,norm]", "partition.placement=[0,1,0]"],
            "tied.*keep all layers with that weight here",
        ),
        ({**small_model(), "tie": [["block.0.weight", "block.4.weight"]]}, [], "No server"),
        (None, ["partition.placement=[0,1]"], "ends on worker 1, which would get the labels.*allow_raw_input=true"),
        (None, ["partition.placement=[0,1]", "topology.allow_raw_input=true"], "No server"),
        (None, ["partition.cuts=[head]"], "leaves no layer for that. Cut earlier, or add topology.allow_raw_input"),
        (None, ["partition.stages=9"], "only 9 layers. Use fewer stages"),
        (SOFTMAX, ["partition.cuts=[head]"], r"last stage \(soft\) has no parameters.*show the labels"),
        (SOFTMAX, [], "No server"),
    ],
)
def test_what_may_leave(tmp_path, model, overrides, words):
    assert re.search(words, dial_nobody(tmp_path, compose(tmp_path, *nowhere(tmp_path), *overrides, model=model)))


def test_what_a_language_model_sends_is_shown(tmp_path, capfd):
    def shown(*overrides):
        refusal = dial_nobody(tmp_path, stagewise.compose([*nowhere(tmp_path), *overrides]))
        return capfd.readouterr().out + refusal

    by_default = shown()
    assert "block.0 float32[2, 64, 64]" in by_default and "524 kB a step" in by_default
    assert "inputs: none\n  labels: none" in by_default
    assert "only an embedding" in shown("partition.cuts=[block.0]")
    allowed = shown("topology.allow_raw_input=true")
    assert "270 kB a step" in allowed and "labels: int64[16, 64] a batch, which are the data itself" in allowed
    assert "inputs: each replica's share" in shown("topology.allow_raw_input=true", "partition.replicas=2")
