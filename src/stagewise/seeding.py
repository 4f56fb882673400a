"""Random numbers follow from the run's seed and from names, never from a stage or a rank."""

import hashlib
import random

import numpy as np
import torch


def derive_seed(*words: object) -> int:
    """32 bits, which is all that the generators of torch's CPU and of numpy use."""
    return int.from_bytes(hashlib.blake2b(repr(words).encode(), digest_size=4).digest(), "little")


def reseed(*words: object) -> None:
    seed = derive_seed(*words)
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
