"""Turns Hydra's composed config into a checked `Spec`. No `DictConfig` travels further."""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stagewise.config.checks import check
from stagewise.config.from_run import reusable_sections
from stagewise.config.idle_keys import refuse_idle_keys
from stagewise.config.inherited import Inheritance, settle
from stagewise.config.keys import flat_keys
from stagewise.config.limits import limited_interpolation
from stagewise.config.recipe import storable
from stagewise.config.resolvers import register_resolvers
from stagewise.config.schema import Spec
from stagewise.config.typed import convert, field_types
from stagewise.errors import StagewiseError

_OPEN_SECTIONS = ("objective", "optimizer", "lr_scheduler", "callbacks", "metrics")  # the user chooses their keys


def make_spec(config: DictConfig | Mapping[str, Any]) -> Spec:
    return read_config(config)[0]


def read_config(config: DictConfig | Mapping[str, Any]) -> tuple[Spec, dict[str, Any]]:
    """Return the spec, and the config as a run's recipe stores it."""
    register_resolvers()
    composed = config if isinstance(config, DictConfig) else OmegaConf.create(dict(config))
    composed = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    written: Any = OmegaConf.to_container(composed)
    try:
        with limited_interpolation(in_total=True):
            inheritance = Inheritance.of(composed, written)
            settle(written, composed.get("action"), inheritance)
            composed = OmegaConf.create(written)
            values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        for key, value in flat_keys(OmegaConf.to_container(composed)):
            if value == MISSING:
                raise StagewiseError(f"{key} has no value. Add {key}=... to the command.") from None
        raise StagewiseError(f"{error.full_key} cannot be resolved: {str(error).splitlines()[0]}") from None
    reusable, for_recipe = copy.deepcopy(reusable_sections(written, values)), storable(written, values)
    _drop_variables(values, _mentioned_words(written))
    if str(dict(flat_keys(written)).get("trainer.microbatches")).startswith("${auto:"):
        values["trainer"]["chooses_microbatches"] = True
    spec = convert(Spec, json.loads(json.dumps({**values, "reusable": reusable}, default=str)))
    check(spec)
    if inheritance:
        refuse_idle_keys(spec, written, inheritance)
    return spec, for_recipe


def _mentioned_words(raw: object) -> set[str]:
    return {word for path in re.findall(r"\$\{([\w.\[\]-]+)", str(raw)) for word in re.findall(r"[\w-]+", path)}


def _drop_variables(values: dict[str, Any], mentioned: set[str]) -> None:
    """Drop the user's own keys that an interpolation reads, as `model.width`. Others are refused later as typos."""
    sections = field_types(Spec)
    for name in list(values):
        if name not in sections:
            if name in mentioned:
                del values[name]
        elif isinstance(values[name], dict) and name not in _OPEN_SECTIONS:
            for key in (values[name].keys() - field_types(sections[name]).keys()) & mentioned:
                del values[name][key]
