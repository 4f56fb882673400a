"""The ways in: the command line, the Python API, a Slurm task and a worker's process."""

import sys

_FLAGS_OF_RUNS = {"-m", "--multirun", "-cd", "--config-dir", "-cn", "--config-name", "-cp", "--config-path"}


def main() -> None:
    """Run the `stagewise` command. It is imported only now, since the other ways in have no use for Hydra's parser."""
    from stagewise.cluster.agent.zygote import ZYGOTE

    flags = {word.partition("=")[0] for word in sys.argv[1:] if word.startswith("-")}
    if flags <= _FLAGS_OF_RUNS and "topology=slurm" not in sys.argv:
        ZYGOTE.start_ahead()

    from stagewise.cli import command_line

    command_line.main()
