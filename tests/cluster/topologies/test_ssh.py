"""topology=ssh, against a real sshd on hosts that see neither the working directory nor the run's."""

import re
import shlex
import signal
import sys

import pytest

import stagewise

from support.chats import assert_like_peft, conversations, lora_overrides, save_chat_model, train_with_peft, write_jsonl
from support.hosts import raised
from support.needs import long
from support.oracle import assert_same_run
from support.runs import ROOT, TRAIN, gated, losses, read_json, small_model, wait_until
from support.ssh import ONLY_PORTS, Lab

OTHERS = ["n2", "n3", "n4"]
MINE = small_model(act={"_target_": "mylib.Act"}, norm={"_target_": "mylib.Norm", "_args_": [16]})
FILES = {
    "mylib/__init__.py": "from torch.nn import LayerNorm as Norm\n\nfrom .layers import Act\n",
    "mylib/layers.py": (
        "import torch\n\nclass Act(torch.nn.Module):\n    def forward(self, x):\n"
        "        import helper\n        return helper.act(x)\n"
    ),
    "helper.py": "def act(x):\n    return x.tanh()\n",
    "unused.py": "PASSWORD = 'stays at home'\n",
    ".env": "stays at home",
    "table.csv": "stays at home",
}


@pytest.fixture
def lab(start, tmp_path):
    with raised("lan") as hosts:
        yield Lab(hosts, start, tmp_path, project='my "best" project\'s -files')


def write_files(lab, files):
    for name, text in files.items():
        (lab.project / name).parent.mkdir(exist_ok=True)
        (lab.project / name).write_text(text)


def places(run_dir):
    return [worker["host"] for worker in read_json(run_dir, "workers.json")]


def test_a_users_model_on_four_hosts_with_only_port_22(lab, reference):
    write_files(lab, FILES)
    for host in ["n1", *OTHERS]:
        lab.hosts.shell(host, ONLY_PORTS.format(22))
    (lab.home("n3") / ".bashrc").write_text("printf 'Welcome!\\nNo newline'; echo Be nice >&2\n")
    lab.serve(*OTHERS)
    run = lab.train("n2,root@n3,n4:22", "partition=4way", model=MINE).finish()
    assert run.err == "" and "All traffic goes inside ssh" in run.out
    assert places(lab.run_dir) == ["n1", "n2", "root@n3", "n4:22"]
    assert_same_run(lab.run_dir, reference())
    assert run.out.count("sent helper.py, mylib/__init__.py, mylib/layers.py and") == 3
    assert not any(b"stays at home" in file.read_bytes() for file in lab.home("n2").rglob("*") if file.is_file())
    assert "layers" in (lab.run_dir / "logs" / "worker-3.log").read_text()
    assert lab.leftovers() == []


SHORT_WAITS = ["trainer.checkpoint_every=3", "timeouts.heartbeat=4"]


def held_after(lab, run, step):
    """`gated` holds fresh workers in their eighth step."""
    run.await_steps(lab.run_dir, step + 1)
    wait_until((lab.run_dir / "checkpoints" / f"step-{step:08}").exists)


def launcher_of(run):
    return next(each for each in run.family() if TRAIN[1] in each.cmdline()[:2])


def printed_command(run):
    return run.out.rpartition("To go on from the last checkpoint:")[2].strip()


@pytest.mark.long
def test_a_run_outlives_its_hosts_one_by_one(lab, tmp_path, reference):
    lab.serve(*OTHERS)
    run = lab.train("n2,n3,n4", "partition=4way", "timeouts.rejoin=2", *SHORT_WAITS, model=gated(tmp_path))
    held_after(lab, run, 6)
    assert "The hosts connect directly" in run.out
    assert "10.77.0.3" in lab.hosts.shell("n2", "ss -Htn state established '( dport != :22 )'")
    lab.hosts.shell("n3", "ip link set ib0 down")
    held_after(lab, run, 12)
    assert places(lab.run_dir) == ["n1", "n2", "n4"]
    lab.hosts.shell("n2", "ip link set enp2s0 down")
    held_after(lab, run, 18)
    assert places(lab.run_dir) == ["n1", "n4"]
    lab.hosts.shell("n4", "ip link set eth1 down")
    wait_until(lambda: run.err.count("Restarting") == 3)
    (tmp_path / "open").touch()
    assert re.findall(r"(\w+) did not come back within 2 s", run.finish().err) == ["n3", "n2", "n4"]
    assert re.findall(r"Starting from step (\d+)", run.out) == ["6", "12", "18"] and places(lab.run_dir) == ["n1"]
    assert_same_run(lab.run_dir, reference())
    page = (lab.run_dir / "report.html").read_text()
    assert "cut anew for 3 workers, on n1, n2, n4" in page and "cut anew for 2 workers, on n1, n4" in page
    *_, for_two, for_one = re.findall(r"go on with: (.*)", (lab.run_dir / "logs" / "run.log").read_text())
    assert "topology.hosts=[n4]' partition.stages=2" in for_two and "topology=local" in for_one
    wait_until(lambda: not lab.leftovers(), 20, "the hosts that were cut off to clear away")


@pytest.mark.long
@pytest.mark.cold_start
def test_a_host_is_started_again_and_no_ending_leaves_a_process(lab, tmp_path, reference):
    lab.serve("n2")
    run = lab.train("n2", *SHORT_WAITS, model=gated(tmp_path))
    held_after(lab, run, 6)
    running = "\n".join(lab.leftovers())
    assert "ssh.agent" in running and "BatchMode" in running and not re.search(r"[0-9a-f]{64}", running)
    lab.hosts.shell("n2", "ip link set enp2s0 down")
    wait_until(lambda: "to start n2 again" in run.out)
    lab.hosts.shell("n2", "ip link set enp2s0 up")
    held_after(lab, run, 12)
    assert "sent no file" in run.out and "cut anew" not in run.err and places(lab.run_dir) == ["n1", "n2"]

    launcher_of(run).kill()  # as if its host had died
    wait_until(lambda: not lab.leftovers(), 20)
    command = re.findall(r"go on with: (.*)", (lab.run_dir / "logs" / "run.log").read_text())[-1]
    run = lab.type(f"{command} hydra.run.dir=run trainer.steps=100000")
    wait_until(lambda: "Starting from step 12" in run.out)
    (tmp_path / "open").touch()
    run.await_steps(lab.run_dir, 20)
    launcher_of(run).send_signal(signal.SIGINT)
    assert "trainer.resume=run" in printed_command(run.finish(130)) and lab.leftovers() == []
    assert losses(lab.run_dir)[:20] == pytest.approx(losses(reference()), abs=1e-5)


@pytest.mark.long
def test_a_model_that_no_longer_fits_stops_with_a_command_that_works(lab, tmp_path, reference):
    """It starts with the manual's own command."""
    lab.serve("n2", "n3")
    lab.config.write_text(f"{lab.config.read_text()}Host lab2\n  HostName n2\nHost lab3\n  HostName n3\n")
    command = re.search(r"```bash\n(.*)", (ROOT / "docs" / "ssh.md").read_text())[1].replace("me@", "root@")
    # The weights, their gradients and their momentum take 19.2 kB.
    limits = ["partition.memory_gb=8e-6", "timeouts.rejoin=0"]
    run = lab.type(f"{command} {shlex.join(lab.arguments(*limits, *SHORT_WAITS, model=gated(tmp_path)))}")
    held_after(lab, run, 6)
    assert "connect directly" in run.out and places(lab.run_dir) == ["n1", "lab2", "root@lab3"]
    lab.hosts.shell("n2", "ip link set enp2s0 down")
    assert "will not fit" in run.finish(1).err and "lab2" not in printed_command(run)
    (tmp_path / "open").touch()
    lab.type(f"{printed_command(run)} hydra.run.dir=run").finish()
    assert set(places(lab.run_dir)) == {"n1", "root@lab3"} and len(places(lab.run_dir)) == 3
    assert_same_run(lab.run_dir, reference())


@pytest.mark.long
def test_a_host_streams_its_own_copy_of_the_weights_also_after_a_restart(lab, tmp_path):
    lab.serve("n2")
    model = save_chat_model(tmp_path / "model", num_hidden_layers=4)
    chats = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in conversations()))
    job = [*lora_overrides(model, chats), "optimizer=sgd", "optimizer.lr=0.02"]
    streamed = ["model.offload=always", "trainer.checkpoint_every=1", "hydra.run.dir=run"]
    dying = "+callbacks.dying._target_=support.callbacks.DyingOnce"
    lab.command(*TRAIN, *job, *streamed, dying, "topology=ssh", "topology.hosts=[n2]").finish()
    summary = read_json(lab.run_dir, "summary.json")
    assert summary["restarts"] == 1 and all(worker["bytes_streamed"] for worker in summary["workers"])
    assert list(lab.home("n2").glob(".cache/stagewise/streamed-1/*.bin"))
    assert_like_peft(lab.run_dir, train_with_peft(stagewise.compose(job), conversations()))


@pytest.mark.long
def test_a_sweep_and_the_doctor_behind_a_jump_host(lab, reference):
    write_files(lab, FILES | {'extra/-it\'s a "table".txt': "goes", "extra/.hidden": "stays"})
    lab.serve("n2", settings=["AllowTcpForwarding=yes"])
    lab.serve("n3", "n4")
    lab.hosts.shell("n1", "ip route add blackhole 10.77.0.3; ip route add blackhole 10.77.0.4")
    lab.config.write_text(f"{lab.config.read_text()}Host n3 n4\n  ProxyJump n2\n")
    sweep = ["partition=2way,4way", "hydra.sweep.dir=sweep", "topology.sync=[extra,'extra/*.txt']"]
    run = lab.train("n3,n4", *sweep, flags=["-m"], model=MINE).finish()
    assert "none is left for n4" in run.err and "leaves out extra/.hidden" in run.out
    assert re.search(r"n3: .* sent extra/-it's a \"table\".txt, helper.py(?s:.*)n3: .* sent no file", run.out)
    assert "Traffic from n1 to n3, n1 to n4 goes inside ssh" in run.out
    assert places(lab.project / "sweep" / "1") == ["n1", "n3", "n4", "n4"]
    for job in "01":
        assert_same_run(lab.project / "sweep" / job, reference())

    write_files(lab, {"helper.py": FILES["helper.py"] + "# changed\n"})
    doctor = lab.train("n3", "action=doctor", model=MINE).finish()
    assert "sent helper.py (" in doctor.out and re.search(r"0 - 1 .* ms .* yes", doctor.out)


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_installation_ends_with_the_launcher(lab, ending):
    (uv := lab.home("n2") / ".local" / "bin" / "uv").parent.mkdir(parents=True)
    uv.write_text('#!/bin/sh\n[ "$1" = python ] || { echo Downloading slowly; sleep 4321; }\n')
    uv.chmod(0o755)
    lab.serve("n2", hidden=[sys.prefix])
    run = lab.train("n2")
    wait_until(lambda: "n2: Downloading slowly" in run.out and "sleep 4321" in lab.hosts.command_lines())
    launcher_of(run).send_signal(ending)
    run.finish(None)
    wait_until(lambda: "sleep 4321" not in lab.hosts.command_lines() and not lab.leftovers(), 20)


def rc(text):
    return lambda lab: (lab.home("n2") / ".bashrc").write_text(text)


def other_host_key(lab):
    lab.known_hosts.write_text(f"* {(lab.directory / 'user_key.pub').read_text()}")


def through_an_unknown_jump_host(lab):
    lab.known_hosts.write_text("")
    lab.config.write_text(f"{lab.config.read_text()}Host hidden\n  ProxyJump n2\n")


TROUBLES = {
    "unknown key": ("n2", lambda lab: lab.known_hosts.write_text(""), "n2: its host key is not known. Run `ssh n2`"),
    "changed key": ("n2", other_host_key, "not the one in known_hosts"),
    "jump host's key": ("hidden", through_an_unknown_jump_host, "host key is not known"),
    "refused login": ("stranger@n2", None, "login was refused"),
    "no sshd": ("n3", None, "connection was refused"),
    "no such name": ("n9", None, "does not resolve"),
    "shell exits": ("n2", rc("echo Your account has expired; exit 1"), "(Your account has expired)"),
    "no python": ("n2", rc("mkdir -p ~/bin; ln -sf /bin/sh ~/bin; PATH=~/bin"), "has no python3"),
    "full disk": ("n2", rc("mount -t tmpfs -o size=64k tmpfs ~"), "n2: the disk of "),
}


@pytest.mark.parametrize("trouble", [own if own in ("unknown key", "full disk") else long(own) for own in TROUBLES])
def test_a_trouble_gives_one_line(lab, trouble):
    host, cause, words = TROUBLES[trouble]
    if cause:
        cause(lab)
    known = lab.known_hosts.read_text()
    lab.serve("n2", hidden=[sys.prefix] * (trouble == "no python"))
    (line,) = lab.train(host).finish(1).err.splitlines()
    assert words in line and lab.known_hosts.read_text() == known
    wait_until(lambda: not lab.leftovers(), 10)
