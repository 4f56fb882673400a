"""Random numbers follow from the run's seed and from names, never from a stage or a rank."""

import base64
import hashlib
import random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def derive_seed(*words: object) -> int:
    """Hash the words to a seed of 32 bits, which is all that the generators of torch's CPU and of numpy use."""
    return int.from_bytes(hashlib.blake2b(repr(words).encode(), digest_size=4).digest(), "little")


def shuffle(values: NDArray[Any], *words: object) -> None:
    """Shuffle in place. This uses RandomState, because its stream is the same in every numpy release."""
    np.random.RandomState(derive_seed(*words)).shuffle(values)


def reseed(*words: object, device: torch.device | None = None) -> None:
    _seed_all(derive_seed(*words), device)


def _seed_all(seed: int, device: torch.device | None) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    if device and device.type not in ("cpu", "meta"):
        module = torch.get_device_module(device)
        (getattr(module, "manual_seed_all", None) or module.manual_seed)(seed)


def python_random_state() -> tuple[Any, bytes, Any]:
    """Return Python's random state, the keys of numpy's and the rest of that, in a form that == compares."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def generator_states(device: torch.device) -> dict[str, Any]:
    """Return the random states of Python, numpy, the CPU and the device. An unused one needs only the seed.

    States are text, so that nothing takes them for activations.
    """
    seed = torch.initial_seed() % 2**32
    states: dict[str, Any] = {"seed": seed}
    if not torch.equal(state := torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state()):
        states["cpu"] = _as_text(state.numpy())
    if device.type not in ("cpu", "meta") and hasattr(torch.get_device_module(device), "get_rng_state"):
        states[device.type] = _as_text(torch.get_device_module(device).get_rng_state(device).numpy())
    python, raw_keys, rest = python_random_state()
    if python != random.Random(seed).getstate():
        states["python"] = [_as_text(np.array(python[1], np.uint32)), python[2]]
    if (keys := np.frombuffer(raw_keys, np.uint32))[0] != seed:
        states["numpy"] = [_as_text(keys), *rest]
    return states


def restore_generators(states: dict[str, Any], device: torch.device) -> None:
    _seed_all(states["seed"], device)
    if "cpu" in states:
        torch.set_rng_state(torch.from_numpy(_from_text(states["cpu"], np.uint8)))
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(
            torch.from_numpy(_from_text(states[device.type], np.uint8)), device
        )
    if "python" in states:
        random.setstate((3, tuple(_from_text(states["python"][0], np.uint32).tolist()), states["python"][1]))
    if "numpy" in states:
        keys, place, has_gauss, gauss = states["numpy"]
        np.random.set_state(("MT19937", _from_text(keys, np.uint32), place, has_gauss, gauss))


def _as_text(array: NDArray[Any]) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _from_text(text: str, dtype: Any) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), dtype).copy()
