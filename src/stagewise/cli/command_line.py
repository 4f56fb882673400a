"""The `stagewise` command, and train.py."""

import argparse
import os
import re
import sys
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from stagewise._compat.hydra import Hydra, get_args_parser, holding_back_files, reword_sweep_banner
from stagewise.config.compose import PRIMARY, hydra_app
from stagewise.config.from_run import expand_from_run, typed_values
from stagewise.config.limits import limited_interpolation
from stagewise.config.recipe import expand_recipe
from stagewise.errors import StagewiseError, explain_os_error
from stagewise.version import VERSION


def main() -> None:
    parser = get_args_parser()
    if "--version" in sys.argv[1:]:
        print(f"stagewise {VERSION}")
        return
    arguments = parser.parse_intermixed_args()
    config_dir = arguments.config_dir or arguments.config_path or _config_dir_being_completed(arguments)
    try:
        with hydra_app(config_dir, arguments.overrides) as app:
            status = _dispatch(app, parser, arguments)
    except StagewiseError as error:
        print(f"error: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except OSError as error:
        key = "hydra.sweep.dir" if arguments.multirun else "hydra.run.dir"
        directory = Path(typed_values(arguments.overrides).get(key, "outputs"))
        print(f"error: {explain_os_error(error, directory, key)}", file=sys.stderr)
        status = 1
    sys.exit(status)


def _config_dir_being_completed(arguments: argparse.Namespace) -> str | None:
    """Return the `--config-dir` of the half-typed line, which the shell hands over in a variable."""
    line = os.environ.get("COMP_LINE", "") if arguments.shell_completion else ""
    typed = re.search(r"\s(?:--config-dir|-cd)[ =]+(\S+)", line)
    return typed[1] if typed and os.path.isdir(typed[1]) else None


def _dispatch(app: Hydra, parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    name, overrides = arguments.config_name or PRIMARY, arguments.overrides
    if not arguments.shell_completion:
        overrides = arguments.overrides = expand_recipe(expand_from_run(overrides))
    if arguments.help:
        app.app_help(name, parser, arguments)
    elif arguments.hydra_help:
        app.hydra_help(name, parser, arguments)
    elif arguments.cfg:
        with limited_interpolation(in_total=True):
            app.show_cfg(name, overrides, arguments.cfg, arguments.package, arguments.resolve)
    elif arguments.shell_completion:
        app.shell_completion(name, overrides)
    elif arguments.info:
        app.show_info(arguments.info, name, overrides)
    else:
        return _run(app, name, arguments)
    return 0


def _run(app: Hydra, name: str, arguments: argparse.Namespace) -> int:
    from stagewise.cli.invocation import Invocation  # not needed for --help

    program = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else ["stagewise"]
    for flag, value in (("--config-dir", arguments.config_dir), ("--config-name", arguments.config_name)):
        program += [flag, value] if value else []
    overrides = list(arguments.overrides)
    is_sweep = arguments.multirun or app.get_mode(name, overrides) == RunMode.MULTIRUN
    invocation = Invocation(program, Path.cwd())

    def task(config: DictConfig) -> float:
        files = dict(held)
        held.clear()
        return invocation.run(config, HydraConfig.get(), files)

    with holding_back_files() as held:
        if is_sweep:
            reword_sweep_banner()
            app.multirun(name, task, [*overrides, "hydra.mode=MULTIRUN"])
        else:
            app.run(name, task, [*overrides, "hydra.mode=RUN"])
    return invocation.finish()
