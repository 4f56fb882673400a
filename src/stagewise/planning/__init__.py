"""Partitions and schedules, as pure functions on plain data. Imports no torch."""
