"""Random numbers follow from the run's seed and from names, never from a stage or a rank."""

import base64
import hashlib
import random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def derive_seed(*words: object) -> int:
    """32 bits, which is all that the generators of torch's CPU and of numpy use."""
    return int.from_bytes(hashlib.blake2b(repr(words).encode(), digest_size=4).digest(), "little")


def shuffle(values: NDArray[Any], *words: object) -> None:
    """In place. With RandomState, because its stream is the same in every numpy release."""
    np.random.RandomState(derive_seed(*words)).shuffle(values)


def reseed(*words: object, device: torch.device | None = None) -> None:
    seed = derive_seed(*words)
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    if device and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device and device.type == "mps":
        torch.mps.manual_seed(seed)


def generator_states(device: torch.device) -> dict[str, str]:
    """Of the CPU and the device. As text, so that nothing takes them for activations."""
    states = {"cpu": torch.get_rng_state()}
    if device.type in ("cuda", "mps"):
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return {kind: base64.b64encode(state.numpy().data).decode() for kind, state in states.items()}


def restore_generators(states: dict[str, str], device: torch.device) -> None:
    for kind in states.keys() & {"cpu", device.type}:
        state = torch.frombuffer(bytearray(base64.b64decode(states[kind])), dtype=torch.uint8)
        if kind == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
