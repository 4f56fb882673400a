"""Turns Hydra's config into a checked, frozen, plain `Spec`. Imports no torch."""
