"""Picks the blueprint for a model's config."""

from stagewise.config.schema import ModelSpec
from stagewise.model.blueprint import Blueprint
from stagewise.model.layered import LayeredBlueprint


def open_blueprint(spec: ModelSpec, seed: int) -> Blueprint:
    return LayeredBlueprint(spec, seed)
