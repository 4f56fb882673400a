import contextlib
import os
import re
import sys

import psutil
import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

import stagewise  # noqa: E402

from support.runs import Command, compose, wait_until  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # tests share the cores, and workers with two threads would spin on them

# `make test-long` runs these, so that `make test` stays under ten minutes on two cores. CI runs both.
LONG = re.compile(
    "|".join(
        [
            r"test_a_pages_examples|elsewhere\[git|where_torch_has_no_rpc|test_the_csv_example|a_step_of_70_seconds",
            r"a_benchmark_still_runs|the_simulated_table|the_manual_from_a_new_vm|a_stale_copy|elsewhere\[editable",
            r"test_awkward_cases\[.*-(gpipe|interleaved|1f1b)\]|partition_and_schedule\[8way-(?!zero)",
            r"bout_of_chaos|command_that_resumes\[15|compiled_stages|a_million_steps|test_optuna|fp16_with_replicas",
            r"a_real_model_from_the_hub|tiny_models_match_plain_pytorch|test_24_workers|two_by_two.*gloo",
            r"a_signalled_job|a_cut_and_a_reset|the_vm_frees|the_vm_receives|outlives_a_cut_cable|replicas_on_hosts",
            r"test_modules.py::test_(dropout_resuming|keywords_changing|no_worker_allocates|the_example_in_the_manual)",
            r"test_slurm.py::test_(every_way_in|a_sweep|refusals|a_dry_run|ctrl_c|replicas|a_task_that_dies)",
            r"test_lan.py::test_(closed_ports|torchrun|an_ipv6|four_hosts.*gloo|a_public|a_host_that_never|a_setting)",
            r"on_every_host\[(stopped|cut)|test_cloud.py::test_(doctor|two_servers|strangers|the_verdict|a_run_waits)",
        ]
    )
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if LONG.search(item.nodeid):
            item.add_marker(pytest.mark.long)


@pytest.fixture(autouse=True)
def hidden_gpus(request, monkeypatch):
    """partition.devices=auto would take them, and the oracle's dropout is the CPU's."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def start(tmp_path):
    """Starts commands, and fails the test if one leaves a process behind."""
    commands = []

    def start(*words, directory=tmp_path, environment=None):
        commands.append(Command(words, directory, environment))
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
