"""Generates text through a pipeline, for any action or objective, with the weights as they are now."""
