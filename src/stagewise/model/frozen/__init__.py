"""Decides which frozen weights are held in which of the compact formats of `kernels.formats`."""
