"""Streams the frozen weights that do not fit a worker's memory from its disk, a piece at a time."""
