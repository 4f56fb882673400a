"""topology=ssh on a new VM behind NAT: the run builds a Python there, and fine-tunes from the laptop."""

import re
import shutil
import sys

import pytest

import stagewise

from support.chats import conversations, lora_overrides, save_chat_model, write_jsonl
from support.hosts import raised
from support.oracle import assert_same_run
from support.runs import TRAIN, layer, losses, read_json, small_model, wait_until
from support.ssh import Lab
from support.wheels import pack_with_requirements

VM = "10.99.0.2"
pytestmark = pytest.mark.long


@pytest.fixture
def lab(start, tmp_path):
    with raised("nat", OPEN="22") as hosts:
        yield Lab(hosts, start, tmp_path, here="laptop")
    shutil.rmtree(tmp_path / "wheels", ignore_errors=True)


def test_lora_from_a_laptop_behind_nat_and_then_an_answer(lab, transformers_imported):
    lab.serve("vm")
    chats = write_jsonl(lab.project / "chats.jsonl", ({"messages": chat} for chat in conversations()))
    job = [*lora_overrides(save_chat_model(lab.project / "model"), chats), "optimizer.lr=0.01"]
    ssh = ["topology=ssh", f"topology.hosts=[{VM}]"]
    run = lab.command(*TRAIN, *job, *ssh, "hydra.run.dir=run").finish()
    assert "inputs: none\n  labels: none" in run.out and run.err == ""
    assert read_json(lab.run_dir, "workers.json")[1]["host"] == VM
    local = stagewise.train(stagewise.compose([*job, "partition=single"]), lab.project / "local").run_dir
    assert losses(lab.run_dir) == pytest.approx(losses(local), abs=1e-5) and len(losses(local)) == 4

    asking = ["action=generate", "generate.prompt=w1", "generate.max_new_tokens=6"]
    lab.command(*TRAIN, *asking, "from_run=run", *ssh, "hydra.run.dir=asked").finish()
    stagewise.train(stagewise.compose([*asking, f"from_run={local}", "partition=single"]), lab.project / "expected")
    asked, expected = (read_json(lab.project / name, "generations.jsonl") for name in ("asked", "expected"))
    assert asked == expected and asked["text"]


def test_raw_input_stays_on_the_laptop(lab):
    lab.serve("vm")
    model = {"layers": {"flat": layer("Flatten"), **small_model()["layers"]}}
    assert "raw input" in lab.train(VM, "partition.cuts=[first]", model=model).finish(1).err
    wait_until(lambda: not lab.leftovers(), 10)


def test_a_host_with_only_python_is_set_up_once(lab, tmp_path, reference):
    """That Python has no pip, as on a new Ubuntu. The VM has no route to an index."""
    home = lab.home("vm")
    lab.hosts.shell("vm", f'{sys._base_executable} -m venv --without-pip "{home}/bare"')
    (home / ".bashrc").write_text('PATH="$HOME/bare/bin:/usr/bin:/bin"\n')
    (settings := home / ".config" / "pip" / "pip.conf").parent.mkdir(parents=True)
    nobody = "index-url = http://127.0.0.1:1/simple\nextra-index-url =\n"
    settings.write_text(f"[global]\n{nobody}find-links =\n")
    (home / ".cache").mkdir()  # in memory, since deleting so many files from a disk is slow
    lab.serve("vm", hidden=[sys.prefix], setup=f'mount -t tmpfs tmpfs "{home}/.cache"')
    (line,) = lab.train(VM).finish(1).err.splitlines()
    assert "no package index" in line and "pip.conf" in line and "topology.python" in line
    (line,) = lab.train(VM, "topology.python='~/bare/bin/python'").finish(1).err.splitlines()
    assert f"on {VM}, it lacks" in line

    wheels = pack_with_requirements(tmp_path / "wheels", "stagewise", "uv")
    settings.write_text(f"[global]\n{nobody}no-index = true\nfind-links = {wheels}\n")
    run = lab.train(VM).finish(seconds=400)
    assert re.search(r"Building one(?s:.*)Installed \d+ packages(?s:.*)using .*/\.cache/stagewise/ssh-1/", run.out)
    assert_same_run(lab.run_dir, reference())
    shutil.rmtree(wheels)
    assert "Building one" not in lab.train(VM, "action=doctor").finish().out
