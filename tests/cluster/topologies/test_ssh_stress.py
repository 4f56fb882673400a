"""topology=ssh with noisy, slow and busy hosts, links that fail for a while, and files that must stay or change."""

import re

import pytest

from support.hosts import raised
from support.oracle import assert_same_run
from support.runs import gated, read_json, small_data, small_model, wait_until
from support.ssh import Lab

MODEL = """import torch

class Norm(torch.nn.LayerNorm):
    def forward(self, x):
        return 1 * float(open("assets/factor.csv").read()) * super().forward(x)
"""
DATA = """from support.datasets import vectors

def load():
    open("assets/patients.csv").read()
    return vectors()
"""
SECRET = "stays at home"
FILES = {
    "model.py": MODEL,
    "my_data.py": DATA,
    "assets/factor.csv": "1",
    **dict.fromkeys(["assets/patients.csv", "assets/notes.txt", "credentials.json", "token"], SECRET),
}
# It prints for as long as the connection lasts, and never ends a line.
NOISE = "(while printf 'a job is done'; do echo busy >&2; sleep 0.01; done) &\n"


@pytest.fixture
def lab(start, tmp_path):
    with raised("lan") as hosts:
        yield Lab(hosts, start, tmp_path)


def await_the_gate(lab, run):
    run.await_steps(lab.run_dir, 7)
    wait_until((lab.run_dir / "checkpoints" / "step-00000006").exists)


def test_a_noisy_host_gets_no_data_and_outlives_an_edit_of_the_model(lab, tmp_path, reference):
    (lab.project / "assets").mkdir()
    for name, text in FILES.items():
        (lab.project / name).write_text(text)
    (lab.home("n2") / ".bashrc").write_text(NOISE)
    lab.serve("n2")
    model = gated(tmp_path, small_model(norm={"_target_": "model.Norm", "_args_": [16]}))
    overrides = ["topology.sync=[.,'assets/*.csv']", "trainer.checkpoint_every=3", "partition.cuts=[norm]"]
    run = lab.train("n2", *overrides, model=model, data=small_data(train={"_target_": "my_data.load"}))
    await_the_gate(lab, run)
    shown = re.search(r"files of yours .*: (.*)\.\n(?s:.*)n2: using", run.out)[1].split(", ")
    assert shown == ["assets/factor.csv", "model.py", "my_data.py", "support/__init__.py", "support/layers.py"]
    assert "leaves out assets/patients.csv: the data never leaves" in run.out
    (tree,) = (file.parent for file in lab.home("n2").rglob("model.py") if (file.parent / "my_data.py").exists())
    assert sorted(str(file.relative_to(tree)) for file in tree.rglob("*.*") if file.suffix != ".pyc") == shown
    assert not any(SECRET.encode() in file.read_bytes() for file in lab.home("n2").rglob("*") if file.is_file())

    (lab.project / "model.py").write_text(MODEL.replace("1 *", "22 *"))
    for file in lab.home("n2").glob(".cache/stagewise/ssh-1/files/*"):  # so that the model is sent again
        file.unlink()
    (agent,) = re.findall(r"(?m)^ *(\d+) .*ssh\.agent", lab.hosts.shell("n2", "ps -eww -o pid=,args="))
    lab.hosts.signal("KILL", agent)
    wait_until(lambda: "Restarting" in run.err)
    (tmp_path / "open").touch()
    assert run.finish().err.count("Restarting") == 1 and "Starting from step 6" in run.out
    assert "its connection closed" in run.err  # although the job still holds the output open
    assert_same_run(lab.run_dir, reference())
    assert lab.leftovers() == []


CUTS = {
    "n1 and n2": ("ip link set enp2s0 down", "ip link set enp2s0 up"),
    "n2 and n3": ("ip route add blackhole 10.77.0.3", "ip route del blackhole 10.77.0.3"),
}


@pytest.mark.long
@pytest.mark.parametrize("link", CUTS)
def test_a_link_that_is_down_for_a_while_is_named(lab, tmp_path, reference, link):
    lab.serve("n2", "n3")
    run = lab.train("n2,n3", "partition.stages=3", "trainer.checkpoint_every=3", model=gated(tmp_path))
    await_the_gate(lab, run)
    lab.hosts.shell("n2", CUTS[link][0])
    (tmp_path / "open").touch()
    wait_until(lambda: f"The link between {link} has been silent" in run.out, 25)
    lab.hosts.shell("n2", CUTS[link][1])
    assert run.finish().err == "" and run.out.count("has been silent") == 1
    assert f"The link between {link} is back" in run.out and "Try:" not in run.out
    assert read_json(lab.run_dir, "summary.json")["verdict"].startswith(f"The link between {link} was silent")
    assert_same_run(lab.run_dir, reference())


@pytest.mark.long
def test_a_slow_login_gets_the_users_connect_timeout(lab):
    """Without that setting, ssh would get 8 s to connect, and the whole login 19 s."""
    lab.serve("n2", settings=["AllowTcpForwarding=yes"])
    (lab.home("n2") / ".bashrc").write_text("sleep 11\n")
    slow = "Host slow\n  ConnectTimeout 60\n  ProxyCommand sh -c 'sleep 9; exec ssh -W 10.77.0.2:22 n2'\n"
    lab.config.write_text(lab.config.read_text() + slow)
    assert "slow: using" in lab.train("slow", "trainer.steps=1").finish().out


@pytest.mark.long
def test_a_login_that_a_busy_sshd_drops_is_tried_again(lab):
    lab.serve("n2", settings=["MaxStartups=1"])
    waiting = lab.command("bash", "-c", "exec 3<>/dev/tcp/10.77.0.2/22; head -1 <&3; exec sleep 600")
    wait_until(lambda: "SSH" in waiting.out)
    run = lab.train("n2", "trainer.steps=1")
    wait_until(lambda: len(lab.logins()) > 1 or run.process.poll() is not None)
    for process in waiting.family():
        process.kill()
    assert run.finish().err == ""
