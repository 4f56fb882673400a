"""Datasets, and a batch order that can be resumed. Knows nothing of workers."""
