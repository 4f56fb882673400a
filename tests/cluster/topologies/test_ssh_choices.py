"""What topology=ssh decides on this side: which hosts, which files, which packages, and who gets which worker."""

import os
import socket
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagewise import StagewiseError
from stagewise.cluster.imports import Imports
from stagewise.cluster.topologies.ssh.bootstrap import FRAME_MARK, write_framed
from stagewise.cluster.topologies.ssh.framing import Unframer
from stagewise.cluster.topologies.ssh.packages import Packages
from stagewise.cluster.topologies.ssh.sharing import workers_per_host
from stagewise.cluster.topologies.ssh.sync import Synced
from stagewise.common.forking import in_a_child
from stagewise.config.spec import make_spec
from stagewise.config.topologies import split_destination
from stagewise.messages.protocol import DataOpened, HostInfo
from stagewise.net.multiplexer import Multiplexer
from stagewise.worker.data_watch import DataWatch

from support.runs import compose, small_data, small_model

CONFIGS = {"conf/model/mine.yaml", "conf/data/mine.yaml"}
STRAY = [b"", b"a job is done\n", b"\0\0\0\1", FRAME_MARK[:3]]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def project(files, *overrides, **described):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return make_spec(compose(tmp_path, "topology=ssh", "topology.hosts=[lab2]", *overrides, **described))

    return project


def test_destinations():
    given = ["lab2", "me@lab3:2222", "me@corp.org@10.0.0.1", "fd00::1", "me@[fd00::1]:22"]
    expected = [("lab2", None), ("me@lab3", 2222), (given[2], None), ("fd00::1", None), ("me@fd00::1", 22)]
    assert list(map(split_destination, given)) == expected


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "me@-x", "lab 2", "it's", "$(x)", "a;b", "lab:0", ""])
def test_a_name_that_is_no_host_is_refused(project, host):
    with pytest.raises(StagewiseError, match=r"topology\.hosts: .* is no host\. Write HOST"):
        project({}, f'topology.hosts=["{host}"]')


def test_imports_are_followed_from_the_model_alone(project):
    files = {
        "net/__init__.py": "",
        "net/blocks.py": "import yaml, absent\nfrom . import ops\nfrom .deep.inner import f\ndef g():\n import late",
        "net/ops.py": "import importlib\nimportlib.import_module('zoo')",
        "net/deep/inner.py": "from ..ops import *",
        "late.py": "this is no Python",
        "zoo/__init__.py": "from importlib import import_module\ndef get(name): return import_module(name)",
        "zoo/one.py": "",
    }
    at_home = {"net/unused.py": "", "my_data.py": "import PIL", "yaml/notes.txt": ""}
    model, data = small_model(act={"_target_": "net.blocks.Act"}), small_data(train={"_target_": "my_data.load"})
    found = Imports(project(files | at_home, model=model, data=data))
    assert found.files.keys() == files.keys() and found.packages == {"PyYAML"}


def test_a_folder_sends_source_code_and_other_files_need_a_name_or_a_pattern(project, tmp_path):
    code = {"lib/ops.py": "", "lib/a/kernel.cu": "", "lib/pad_token.py": ""}
    plain = {"lib/a/words.txt": "", "lib/tokenizer.json": ""}
    private = {
        "lib/.env": "",
        "lib/.git/hook.py": "",
        "lib/server.pem": "",
        "lib/credentials.json": "",
        "lib/hf_token.txt": "",
        "lib/secrets.py": "",
        "lib/deploy.txt": "-----BEGIN OPENSSH PRIVATE KEY-----",
        "lib/old/summary.json": "",
        "lib/old/notes.txt": "",
    }
    data = small_data(train={"_target_": "my_data.load", "parts": [{"path": "lib/rows.txt"}, "lib/texts"]})
    everything = code | plain | private | {"lib/rows.txt": "", "lib/texts/one.txt": ""}

    def sent(*names):
        spec = project(everything, f"topology.sync={list(names)}", data=data)
        return set(Synced(spec, tmp_path / "run").choose(DataOpened([], [], []))[0])

    assert sent("lib") == sent(".") == sent("l*") == code.keys()
    assert sent("lib/**/*.txt") == {"lib/a/words.txt"} and sent("**") - code.keys() - plain.keys() == CONFIGS
    os.symlink(tmp_path / "lib/a", "lib/link")
    assert sent("lib") == code.keys() and sent(*private) == private.keys()
    refusals = {"absent": "matches nothing", "..": "outside the working directory", "lib/rows.txt": "never leaves"}
    for name, words in refusals.items():
        with pytest.raises(StagewiseError, match=words):
            sent(name)


# How the data reads assets/a.csv, whether it does so for a sample, and which of the files then still go.
READERS = {
    "python": ("open('assets/a.csv').close()", False, "b.csv words.txt"),
    "another program": ("subprocess.run(['cat', 'assets/a.csv'])", False, "b.csv words.txt"),
    "a C library": ("ctypes.CDLL(None).fopen(b'assets/a.csv', b'r')", False, "b.csv words.txt"),
    "a hard link": ("os.link('assets/a.csv', 'other'); open('other').close()", False, "b.csv words.txt"),
    "a file for each sample": ("open('assets/a.csv').close()", True, "words.txt"),
    "a listing": ("os.listdir('assets')", False, ""),
    "an import": ("sys.path.append('assets'); import ops", True, "a.csv b.csv words.txt"),
}


@pytest.mark.parametrize("reader", READERS)
def test_what_the_data_opens_stays(project, tmp_path, reader):
    """In a process of its own, since an audit hook cannot be removed."""
    line, is_sampling, expected = READERS[reader]
    names = ["a.csv", "b.csv", "words.txt", "ops.py"]
    spec = project({f"assets/{name}": "" for name in names}, "topology.sync=['assets/*']")
    synced = Synced(spec, tmp_path / "run")

    def watched():
        watch = DataWatch(spec.topology.sync)
        with watch.watching(is_sampling):
            exec(f"import ctypes, os, subprocess, sys; {line}", {})
        return watch.report()

    going, staying = synced.choose(in_a_child(watched))
    assert {path.name for path in going.values()} == {"ops.py", *expected.split()}
    assert len(going) + len(staying) == len(names)


@given(st.lists(st.tuples(st.binary() | st.just(FRAME_MARK), st.sampled_from(STRAY))), st.integers(1, 40))
def test_stray_output_is_told_from_frames_however_it_is_cut(parts, size):
    reading, writing = os.pipe()
    for ours, stray in parts:
        write_framed(writing, ours)
        os.write(writing, stray)
    os.close(writing)
    with open(reading, "rb") as stream:
        output = stream.read() + FRAME_MARK + b"0000" + b"later"
    frames = Unframer()
    found = [frames.feed(output[start : start + size]) for start in range(0, len(output), size)]
    assert frames.has_ended
    for side in (0, 1):
        assert b"".join(own[side] for own in found) == b"".join(own[side] for own in parts)


def test_a_job_needs_only_its_own_packages(project):
    plain = Packages(project({}), ["PyYAML"])
    tuning = Packages(project({}, "model=huggingface", "model.name=some/model", "adapter=lora"), [])
    assert set(tuning.names) ^ set(plain.names) == {"transformers", "peft", "pyyaml"}
    here = dict(pin.split("==") for pin in plain.pins)
    assert plain.objection("3.12.1", here) is None and set(plain.pins) < set(plain.constraints())
    assert "Python 3.9.2" in plain.objection("3.9.2", here) and "lacks peft" in tuning.objection("3.12.1", here)
    assert "has torch 2.4.0+cpu" in plain.objection("3.12.1", here | {"torch": "2.4.0+cpu"})


@pytest.mark.parametrize(
    ("workers", "cores", "memory", "gpus", "expected"),
    [
        (6, [4, 4, 4], [8, 8, 8], [0, 0, 0], [2, 2, 2]),
        (5, [4, 16], [8, 64], [0, 0], [1, 4]),
        (4, [16, 16], [64, 8], [0, 0], [3, 1]),
        (5, [64, 2, 2], [64, 8, 8], [0, 1, 3], [1, 1, 3]),
    ],
)
def test_workers_are_shared_out(workers, cores, memory, gpus, expected):
    assert workers_per_host(workers, [HostInfo("", *own) for own in zip(cores, memory, strict=True)], gpus) == expected


def test_a_stream_that_nobody_reads_holds_up_no_other():
    far = {}

    def dial(target):
        if target == 9:
            raise ConnectionRefusedError
        far[target], other = socket.socketpair()
        return other

    wires = socket.socketpair()
    one, other = (Multiplexer(os.dup(wire.fileno()), os.dup(wire.fileno()), dial) for wire in wires)
    near = {}
    for target, end in ((1, one), (2, other), (9, one)):
        near[target], carried = socket.socketpair()
        near[target].settimeout(30)
        end.carry(carried, target)
    content = os.urandom(5 << 20)
    near[1].sendall(content)
    near[1].close()
    one.control.sendall(b"order")
    assert other.control.recv(5) == b"order" and near[9].recv(1) == b""
    assert far[1].makefile("rb").read() == content
    threading.Timer(0.1, wires[0].shutdown, [socket.SHUT_RDWR]).start()
    assert near[2].recv(1) == one.control.recv(1) == other.control.recv(1) == b""
