"""Turns a run's events into the terminal view and files. It never steers the run."""
