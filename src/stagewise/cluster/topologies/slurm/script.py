"""The sbatch script."""

import shlex
from pathlib import Path

from stagewise.config.schema import Spec
from stagewise.errors import StagewiseError
from stagewise.storage.run_directory import LOGS

OUTPUT = Path(LOGS, "slurm.out")


def sbatch_flags(spec: Spec, run_dir: Path) -> list[tuple[str, list[str]]]:
    """Return each sbatch flag, with the config key that it comes from."""
    topology, workers = spec.topology, spec.partition.workers
    options = {
        "job-name": ("", "stagewise"),
        "nodes": ("topology.nodes", topology.nodes or workers),
        "ntasks": ("", workers),
        "time": ("topology.time", topology.time),
        "partition": ("topology.queue", topology.queue),
        "account": ("topology.account", topology.account),
        "mem": ("topology.memory", topology.memory),
        "cpus-per-task": ("topology.cpus", topology.cpus),
        "gpus-per-task": ("topology.gpus", topology.gpus),
        "output": ("hydra.run.dir", str(run_dir / OUTPUT).replace("%", "%%")),
        "open-mode": ("", "append"),
        "signal": ("", topology.warn_before and f"USR1@{topology.warn_before}"),
    }
    return [
        *((key, [f"--{name}={value}"]) for name, (key, value) in options.items() if value),
        ("", ["--requeue"]),
        *(("topology.sbatch_flags", flag) for flag in split_flags(topology.sbatch_flags, "sbatch")),
    ]


def batch_script(spec: Spec, run_dir: Path, command: list[str]) -> str:
    topology, flags = spec.topology, sbatch_flags(spec, run_dir)
    return "\n".join(
        [
            "#!/bin/bash" + (" -l" if topology.setup else ""),  # `module` exists only in a login shell
            *(" ".join(["#SBATCH", *(_quoted(key, word) for word in flag)]) for key, flag in flags),
            "",
            "set -e",
            *topology.setup,
            "",
            "# This starts a task for each worker with srun. The run's whole config is in job.json, beside this file.",
            f"exec {shlex.join(command)}",
            "",
        ]
    )


def split_flags(flags: tuple[str, ...], program: str) -> list[list[str]]:
    """Split each entry, which is one flag such as `--comment=two words` or `-C fast`, into command-line words."""
    words = []
    for flag in flags:
        if not flag.startswith("-"):
            raise StagewiseError(f"topology.{program}_flags: '{flag}' is not a flag. Write each as --name=value.")
        name, _, value = flag.partition(" ")
        words.append([flag] if "=" in name or not value else [name, value.strip()])
    return words


def _quoted(key: str, value: str) -> str:
    if not value.isprintable() or "\\" in value:
        raise StagewiseError(f"{key}={value!r} holds a line break or a backslash, which sbatch cannot take. Remove it.")
    return shlex.quote(value)
