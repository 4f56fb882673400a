import contextlib
import gc
import os
import signal
import sys
import tempfile

import psutil
import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")
gc.disable()  # until all is imported

import stagewise  # noqa: E402
from stagewise._compat.dynamo import load_dynamo  # noqa: E402

from support import preloading, warm_zygote  # noqa: E402
from support.runs import ENVIRONMENT, Command, compose, wait_until  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
load_dynamo()  # as the zygote does; else each child that a test forks would import it again
os.environ["USE_HUB_KERNELS"] = "NO"  # the oracles' from_pretrained would download them
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # tests share the cores, and workers with two threads would spin on them
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) is signal.SIG_IGN:  # as under nohup; the tests' commands would inherit that
        signal.signal(number, lambda *_: None)


def pytest_configure(config):
    """The user's own cache stays untouched. xdist's processes inherit this one."""
    global _cache
    config.addinivalue_line("markers", "cold_start: its commands import torch themselves; see support/preloading.py")
    if "PYTEST_XDIST_WORKER" not in os.environ:
        _cache = tempfile.TemporaryDirectory(prefix="stagewise-cache-")
        os.environ["STAGEWISE_CACHE"] = _cache.name


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_unconfigure():
    if "PYTEST_XDIST_WORKER" not in os.environ:
        _cache.cleanup()


@pytest.fixture(autouse=True)
def hidden_gpus(request, monkeypatch):
    """partition.devices=auto would take them, and the oracle's dropout is the CPU's."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def transformers_imported(monkeypatch):
    """Spares each worker seconds, in this process's runs and in commands."""
    warm_zygote.use(monkeypatch)


@pytest.fixture
def start(request, monkeypatch, hidden_gpus, tmp_path):
    """Starts commands, and fails the test if one leaves a process behind."""
    commands, usual = [], {}
    if sys.platform == "linux" and not any(map(request.node.get_closest_marker, ("cold_start", "gpu"))):
        libraries = preloading.TRANSFORMERS if "transformers_imported" in request.fixturenames else preloading.TORCH
        monkeypatch.setenv(preloading.VARIABLE, preloading.server_for(libraries))
        usual = {"PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}:{preloading.HOOK}"}

    def start(*words, directory=tmp_path, environment=None):
        commands.append(Command(words, directory, usual | (environment or {})))
        return commands[-1]

    yield start
    unfinished = [command for command in commands if command.process.poll() is None]
    try:
        for command in set(commands) - set(unfinished):
            wait_until(lambda command=command: not command.family(), 20, "the command's processes to end")
    finally:
        for command in commands:
            for process in command.family():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            command.process.wait()
            print(command, file=sys.stderr)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The run directory of an unbroken run on one local worker."""
    made = {}

    def reference(*overrides, model=None, data=None):
        key = repr((overrides, model, data))
        if key not in made:
            directory = tmp_path_factory.mktemp("reference")
            config = compose(directory, "partition.devices=cpu", *overrides, "partition=single", model=model, data=data)
            made[key] = stagewise.train(config, directory / "run").run_dir
        return made[key]

    return reference
