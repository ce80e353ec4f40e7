"""The crawl of an env and its wrappers, which saves only what has changed since it was built."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import AtariPreprocessing, NormalizeObservation, NormalizeReward, vector

from rlkit.envs.adapters.simulator import is_simulator
from rlkit.envs.batch import EnvBatch
from rlkit.envs.layers import UserEnv
from rlkit.run.crawl import Crawl
from rlkit.run.object_contents import is_users, kind_of, not_saved, package_of, read_attributes
from rlkit.run.state import capture, restore
from rlkit.run.trust import is_data

# gymnasium's normalisers, by the attribute with the statistics, which the sampler saves.
NORMALIZERS = {
    "obs_rms": (NormalizeObservation, vector.NormalizeObservation),
    "return_rms": (NormalizeReward, vector.NormalizeReward),
}
# Those of gymnasium's attributes that say how an env was made.
_NOT_STATE = {"spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
_PICTURES = {"obs_buffer", "obs_queue", "stacked_obs"}  # an Atari game's reset makes them anew
_STOCK = ("gymnasium", "pettingzoo", "mpe2", "ale_py", "rlkit")
_PACKAGES_OF_DATA = sys.stdlib_module_names | {"numpy", "torch", "gymnasium", "rlkit"}


def _package(value: Any) -> str:
    return package_of(type(value).__module__)


class EnvCrawl(Crawl):
    """A simulator that it cannot see into is left alone: a copy would part from what refers to it.

    `layers` are the env and its wrappers, from the inside out.
    """

    only_changes = True

    def __init__(self, layers: Sequence[UserEnv]) -> None:
        super().__init__()
        self.layers = layers
        self._skipped = _NOT_STATE
        if any(isinstance(layer, AtariPreprocessing) for layer in layers):
            self._skipped = _NOT_STATE | _PICTURES
        counts = Counter[str]()
        for layer in layers:
            counts[name := type(layer).__name__] += 1
            self.add(name if counts[name] == 1 else f"{name} {counts[name]}", layer)

    def kind_of(self, value: Any) -> str:
        kind, cls = kind_of(value), type(value)
        if hasattr(cls, "obtain_samples"):  # an algorithm or a sampler, which holds the env
            return "constant"
        if any(value is layer for layer in self.layers):
            return "object" if kind == "opaque" else kind
        is_known = is_users(cls.__module__) or _package(value) in _PACKAGES_OF_DATA
        if kind == "object" and not (is_known or isinstance(value, gymnasium.Env)):
            held = read_attributes(kind, value).values()
            if any(kind_of(item) == "opaque" for item in held):
                return "opaque"  # it is a library's handle on something else
        return kind

    def is_covered(self, value: Any, state_dict_owner: type) -> bool:
        return False  # an env's `state_dict` need hold only what lasts across episodes

    def not_saved(self, value: Any) -> set[str]:
        if not isinstance(value, gymnasium.Env | VectorEnv | EnvBatch):
            return not_saved(value)
        pooled = {name for name, classes in NORMALIZERS.items() if isinstance(value, classes)}
        return not_saved(value) | self._skipped | pooled

    def may_copy(self, value: Any) -> bool:
        if type(value) is np.ndarray:  # unless it is a view into a simulator's memory
            while isinstance(value, np.ndarray):
                value = value.base
            return (
                isinstance(value, bytes | bytearray | memoryview | None)
                or _package(value) == "torch"
            )
        if isinstance(value, type) and all(_package(x) in _STOCK for x in self.layers):
            # A replay makes such an env's objects again, so its snapshots need no trust.
            return is_data(value.__module__, value.__name__)
        cls = type(value)
        if _package(value) in _PACKAGES_OF_DATA or is_users(cls.__module__):
            return True
        return kind_of(value) != "opaque" and cls.__getstate__ is object.__getstate__

    def is_whole(self) -> bool:
        """Whether it has seen into all that the layers held at the start."""
        return not self.unsaved() and all(kind_of(x) != "opaque" for x in self.layers)

    def can_copy_episode(self) -> bool:
        """Whether the layers, as they are now, would go on alike from what `save` gives. A set
        would not, since its order depends on its past."""
        now = EnvCrawl(self.layers)
        has_sets = any(isinstance(anchor.value, set) for anchor in now.objects.values())
        return now.is_whole() and not has_sets and not self.save()["lost"]

    def save(self) -> dict[str, Any]:
        return capture(self)

    def load(self, saved: dict[str, Any], device: Any = "cpu") -> None:
        """Restore the layers. The state of a wrapper that this env lacks is left unused."""
        restore(self, saved, device, without=set(saved.get("roots", ())) - self.roots.keys())


class VectorEnvCrawl(EnvCrawl):
    """A vector env's episodes cannot be replayed, so here a simulator is pickled if it can be."""

    def __init__(self, layers: Sequence[UserEnv]) -> None:
        super().__init__(layers)
        for name, layer in zip(list(self.roots), layers, strict=False):
            if hasattr(layer, "__setstate__") and _pickles_itself(layer) and not self.is_whole():
                self.add(f"pickle of {name}", _Pickled(layer))

    def may_copy(self, value: Any) -> bool:
        return True

    def covers(self, lost: Sequence[str]) -> bool:
        """Whether all that it cannot save, `lost` too, is in layers that save themselves."""
        unsaved = [*lost, *("".join(anchor.path) for anchor in self.unsaved())]
        for name, layer in zip(self.roots, self.layers, strict=False):
            is_lacking = kind_of(layer) == "opaque" or any(
                path.startswith((f"{name}.", f"{name} (")) for path in unsaved
            )
            if is_lacking and not (hasattr(type(layer), "state_dict") or _pickles_itself(layer)):
                return False
        return True


class SimulatorCrawl(VectorEnvCrawl):
    """This neither enters nor pickles the objects of a physics engine, which live on its device.

    It saves the numbers and tensors around them, such as the count of steps behind a curriculum.
    """

    def kind_of(self, value: Any) -> str:
        if kind_of(value) == "object" and is_simulator(value):  # as within a wrapper for rsl_rl
            return "object"
        kind = super().kind_of(value)
        is_env = isinstance(value, gymnasium.Env) or any(value is layer for layer in self.layers)
        return "opaque" if kind == "object" and not (is_env or self.may_copy(value)) else kind

    def may_copy(self, value: Any) -> bool:
        return _package(value) in _PACKAGES_OF_DATA or is_users(type(value).__module__)


def _pickles_itself(layer: UserEnv) -> bool:
    """Whether it has a `__getstate__`. EzPickle's keeps only arguments, and does not count."""
    return type(layer).__getstate__ not in (object.__getstate__, EzPickle.__getstate__)


class _Pickled:
    """This lets a layer's `__getstate__` and `__setstate__` serve as its `state_dict`."""

    not_saved = ("layer",)

    def __init__(self, layer: UserEnv) -> None:
        self.layer = layer

    def state_dict(self) -> Any:
        return self.layer.__getstate__()

    def load_state_dict(self, state: Any) -> None:
        self.layer.__setstate__(state)
