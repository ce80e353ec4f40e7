"""Random streams derived from one seed, and the process's global generators."""

import random
import secrets
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def draw_seed() -> int:
    return secrets.randbits(31)


def _sequence(seed: int, keys: tuple[int | str, ...]) -> np.random.SeedSequence:
    spawn_key = [zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys]
    return np.random.SeedSequence(seed, spawn_key=spawn_key)


def derive_seed(seed: int, *keys: int | str) -> int:
    """The seed of the stream that `keys` name. Streams with different keys are independent."""
    return int(_sequence(seed, keys).generate_state(1, np.uint64)[0]) >> 1


def derive_generator(seed: int, *keys: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(_sequence(seed, keys)))


def seed_globals(seed: int, cuda: bool = True) -> None:
    """Seed Python, NumPy and, in a process that has imported it, torch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        seed_torch = torch.manual_seed if cuda else torch.default_generator.manual_seed
        seed_torch(seed % 2**64)


def drawn_globals(seed: int) -> set[str]:
    """The generators that have been drawn from since `seed_globals(seed)`. This moves them all."""

    def next_numbers() -> dict[str, object]:
        numbers: dict[str, object] = {"random": random.random(), "np.random": np.random.random()}
        if torch := sys.modules.get("torch"):
            numbers["torch"] = torch.get_rng_state().numpy().tobytes()
        return numbers

    now = next_numbers()
    seed_globals(seed, cuda=False)
    return {name for name, number in next_numbers().items() if number != now[name]}


def global_states() -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            states["cuda"] = torch.cuda.get_rng_state_all()
    return states


def compact_global_states() -> dict[str, Any]:
    """The global generators' states, with Python's 625 numbers as an array, which saves faster."""
    version, numbers, gaussian = random.getstate()
    return global_states() | {"python": (version, np.array(numbers), gaussian)}


def set_global_states(states: dict[str, Any]) -> None:
    version, numbers, gaussian = states["python"]
    is_array = isinstance(numbers, np.ndarray)
    random.setstate((version, tuple(numbers.tolist()) if is_array else numbers, gaussian))
    np.random.set_state(states["numpy"])
    if "torch" in states:
        torch = sys.modules["torch"]
        torch.set_rng_state(states["torch"])
        if "cuda" in states and torch.cuda.is_available():
            torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])


@contextmanager
def isolated_globals(seed: int | None = None) -> Iterator[None]:
    """Within the block the global generators start from `seed`; after it they are as before."""
    states = global_states()
    try:
        if seed is not None:
            seed_globals(seed, cuda="cuda" in states)
        yield
    finally:
        set_global_states(states)
