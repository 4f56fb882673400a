"""The parts of Hydra that `@hydra.main` is made of. With them we reword errors and add a config source."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl as ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource as FileConfigSource
from hydra._internal.hydra import Hydra as Hydra
from hydra._internal.sources_registry import SourcesRegistry as SourcesRegistry
from hydra._internal.utils import create_config_search_path as create_config_search_path
from hydra._internal.utils import get_args_parser as get_args_parser
from hydra.core import utils
from hydra.core.plugins import Plugins
from omegaconf import OmegaConf

_includes: ContextVar[tuple[Callable[[Sequence[str]], None], tuple[str, ...]] | None]
_includes = ContextVar("includes", default=None)
_create_defaults_tree = defaults_list._create_defaults_tree_impl


def _watched_tree(repo: Any, root: Any, *arguments: Any, **keywords: Any) -> Any:
    if (watching := _includes.get()) is None:
        return _create_defaults_tree(repo, root, *arguments, **keywords)
    node = root.node
    has_path = not (node.is_virtual() or node.is_deleted() or node.is_missing()) and node.get_name() is not None
    watch, chain = watching[0], (*watching[1], node.get_config_path() if has_path else "")
    watch(chain)
    token = _includes.set((watch, chain))
    try:
        return _create_defaults_tree(repo, root, *arguments, **keywords)
    finally:
        _includes.reset(token)


@contextlib.contextmanager
def watching_includes(watch: Callable[[Sequence[str]], None]) -> Iterator[None]:
    """Call `watch` with the chain of configs that leads to each entry of a defaults list, in this thread."""
    defaults_list._create_defaults_tree_impl = _watched_tree
    token = _includes.set((watch, ()))
    try:
        yield
    finally:
        _includes.reset(token)


def reword_sweep_banner() -> None:
    """Drop "locally" from Hydra's banner for a sweep, since the topology decides where the jobs run."""

    def reword(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("Launching"):
            record.msg = record.msg.removesuffix(" locally")
        return True

    logging.getLogger("hydra._internal.core_plugins.basic_launcher").addFilter(reword)


@contextlib.contextmanager
def holding_back_files() -> Iterator[dict[Path, str]]:
    """Collect .hydra/ and multirun.yaml in a dict, since Hydra would write them before a job can be refused."""
    held: dict[Path, str] = {}
    Plugins.instance()  # it loads the sweeper's module afresh
    basic_sweeper: Any = sys.modules["hydra._internal.core_plugins.basic_sweeper"]

    def hold(cfg: Any, filename: str, output_dir: Path) -> None:
        held[output_dir / filename] = OmegaConf.to_yaml(cfg)

    class SweepersOmegaConf(OmegaConf):
        @staticmethod
        def save(config: Any, f: Any, resolve: bool = False) -> None:
            hold(config, f.name, f.parent.absolute())

    save, utils._save_config, basic_sweeper.OmegaConf = utils._save_config, hold, SweepersOmegaConf
    try:
        yield held
    finally:
        utils._save_config, basic_sweeper.OmegaConf = save, OmegaConf
