"""Sets Hydra up with stagewise's configs and the user's, and rewords its errors."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hydra import version as hydra_version
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stagewise._compat.hydra import ConfigLoaderImpl, Hydra, SourcesRegistry, create_config_search_path
from stagewise.config.from_run import OPTION, expand_from_run, refuse_untyped
from stagewise.config.keys import flat_keys
from stagewise.config.limits import check_overrides, limited_includes, limited_interpolation
from stagewise.config.recipe import expand_recipe
from stagewise.config.resolvers import register_resolvers
from stagewise.config.user_files import UserConfigSource
from stagewise.errors import StagewiseError, suggest

PRIMARY = "config"
_GROUPS_WITH_OWN_KEYS = ("topology", "callbacks", "data", "adapter")
_SLURMS_PARTITION = "What Slurm calls a partition is topology.queue."


class _QuickHelp(Hydra):
    def format_config_groups(self, predicate: Callable[[str], bool], compact: bool = True) -> str:
        """List the config groups. Hydra's method copies all configs for each folder, which takes over a second."""
        assert isinstance(self.config_loader, ConfigLoaderImpl)
        listed = self.config_loader.repository.get_group_options

        def lines(parent: str) -> Iterator[str]:
            for group in (f"{parent}/{name}".lstrip("/") for name in listed(parent, ObjectType.GROUP)):
                if predicate(group) and (options := _offered(listed(group, ObjectType.CONFIG))):
                    yield f"{group}: {', '.join(options)}\n"
                yield from lines(group)

        return "".join(lines(""))


def compose(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> DictConfig:
    """Return the config that `stagewise --config-dir CONFIG_DIR OVERRIDES...` would run."""
    with hydra_app(config_dir, overrides) as app:
        config = _compose(app, expand_recipe(expand_from_run(overrides)))
        refuse_untyped(config, overrides)
        return config


@contextlib.contextmanager
def hydra_app(config_dir: str | Path | None, overrides: Sequence[str]) -> Iterator[Hydra]:
    check_overrides(overrides)
    register_resolvers()
    hydra_version.setbase("1.3")
    search_path = create_config_search_path("pkg://stagewise.conf")
    if config_dir is not None:
        SourcesRegistry.instance().register(UserConfigSource)
        # Ahead of the packaged configs, so that a user's file of the same name wins.
        search_path.prepend("user", f"user://{_checked(Path(config_dir))}", SearchPathQuery(provider="main"))
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    app = _QuickHelp.create_main_hydra2(task_name="stagewise", config_search_path=search_path)
    try:
        with limited_includes(), limited_interpolation(in_total=False):
            yield app
    except (HydraException, OmegaConfBaseException) as error:
        raise StagewiseError(_reword(error, app, overrides)) from None
    finally:
        GlobalHydra.instance().hydra = callers


def _checked(config_dir: Path) -> Path:
    if not config_dir.is_dir():
        raise StagewiseError(f"--config-dir {config_dir} is not a directory. It should hold model/, data/ and so on.")
    users_primary = config_dir / f"{PRIMARY}.yaml"
    if users_primary.exists() and b"new_run_dir" not in users_primary.read_bytes():
        raise StagewiseError(
            f"{users_primary} would hide stagewise's defaults. Rename it to mine.yaml, begin it with "
            f"`defaults: [{PRIMARY}, _self_]`, and add --config-name mine."
        )
    return config_dir.resolve()


def _compose(app: Hydra, overrides: Sequence[str]) -> DictConfig:
    config = app.compose_config(PRIMARY, list(overrides), run_mode=RunMode.RUN, from_shell=False)
    without_hydra = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    OmegaConf.set_struct(without_hydra, True)
    return without_hydra


def _offered(options: Sequence[str]) -> list[str]:
    """Return a group's options, less the one that `from_run` has added for its own use."""
    return [option for option in options if option != OPTION]


def _reword(error: Exception, app: Hydra, overrides: Sequence[str]) -> str:
    text = str(error).strip()
    if isinstance(error, OverrideParseException):
        return (
            f"'{error.override}' cannot be read as key=value. Put a value with spaces or special characters "
            "in quotes, inside the shell's own: \"key='my value'\"."
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and "/" in error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        may_mean_a_queue = group == "partition" and "topology=slurm" in overrides
        return (
            f"{group}={option} is not an option. {suggest(option, _offered(error.options or []))} "
            f"One of your own is found with --config-dir DIR, as DIR/{group}/{option}.yaml."
            + (f" {_SLURMS_PARTITION}" if may_mean_a_queue else "")
        )
    if unknown := re.match(r"Could not override '([^']+)'", text):
        return _unknown_key(unknown[1], app, overrides)
    if isinstance(error.__cause__, StagewiseError):
        return str(error.__cause__)
    return f"{text} {str(error.__cause__ or '').partition(chr(10))[0]}".strip()


def _unknown_key(key: str, app: Hydra, overrides: Sequence[str]) -> str:
    groups = app.config_loader.list_groups("")
    choices = [word.split(",")[0] for word in overrides if word.partition("=")[0] in groups]
    typed = next((word for word in overrides if word.startswith(f"{key}=")), key)
    if key == "topology.partition":
        return f"{typed}: there is no such key. {_SLURMS_PARTITION}"
    section = key.partition(".")[0]
    options = app.config_loader.get_group_options(section) if section in _GROUPS_WITH_OWN_KEYS else ()
    if owners := [f"{section}={option}" for option in _offered(options) if key in _keys(app, [f"{section}={option}"])]:
        return f"{typed}: this key belongs to another choice of {section}. Add {' or '.join(owners)}."
    known = [*_keys(app, choices), *groups]
    return f"{typed}: there is no key '{key}'. {suggest(key, known)} To add a new key, write +{typed}."


def _keys(app: Hydra, overrides: Sequence[str]) -> list[str]:
    try:
        return [key for key, _ in flat_keys(OmegaConf.to_container(_compose(app, overrides)))]
    except HydraException:
        return _keys(app, []) if overrides else []
