"""The stored formats: weights and checkpoints, as files and bytes. Imports no torch."""
