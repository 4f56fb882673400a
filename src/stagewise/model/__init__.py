"""Builds layers, singly and lazily, and says what they cost. Knows nothing of workers."""
