"""What an env uses outside its own attributes: the global generators, and other modules' state."""

import inspect
import random
import sys
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from rlkit.run.crawl import Crawl
from rlkit.run.object_contents import is_users, kind_of, package_of, referred_to_by
from rlkit.run.seeds import derive_seed

_STATELESS = {"numpy", "scipy", "torch", "gymnasium", "pettingzoo", "rlkit"}
_STATELESS |= {"pygame", *sys.stdlib_module_names}  # pygame only draws pictures
_DESCRIPTIONS = ("metadata", "observation_space", "action_space", "not_saved")
EnvStep = Callable[[Any], Any]


@lru_cache(maxsize=1024)
def _used_by(code: Any) -> frozenset[str]:
    """What a class or a function refers to: the names of packages, and "state" if it may keep some
    of the env's state where a crawl does not look."""
    used, seen, waiting = set(), set(), [code]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        value = getattr(value, "fget", None) or getattr(value, "__func__", value)
        if isinstance(getattr(value, "__self__", None), random.Random):
            used.add("random")
        elif isinstance(value, type | FunctionType):
            used.add(package := package_of(value.__module__))
            if is_users(value.__module__) or package in {package_of(code.__module__)} - _STATELESS:
                waiting += referred_to_by(value, _DESCRIPTIONS)
            elif package not in _STATELESS:
                used.add("state")
        elif isinstance(value, ModuleType):
            used.add(package := package_of(value.__name__))
            if package not in _STATELESS and not is_users(value.__name__):
                used.add("state")
        elif kind_of(value) not in ("value", "constant") and not (
            inspect.isroutine(value) and package_of(value.__module__) in _STATELESS
        ):
            used.add("state")
    return frozenset(used)


class OwnGlobals:
    """An env's own streams of the global generators, so that its draws do not depend on which
    other envs share its process. Within `with`, they stand in for the process's.

    Changing NumPy's takes next to no time. Python's and torch's take microseconds, and so are
    changed only for an env whose code refers to them. gymnasium's own envs draw from none.
    The `crawl` of the env saves the streams.
    """

    def __init__(self, seed: int, crawl: Crawl) -> None:
        held = (x for x in crawl.objects.values() if x.kind in ("object", "module", "function"))
        code: set[Any] = {x.value if x.kind == "function" else type(x.value) for x in held}
        used = set[str]().union(*map(_used_by, code))
        self.may_draw = not used <= {"builtins", "gymnasium", "rlkit"}
        self.may_hide_state = "state" in used
        self.bits = np.random.MT19937(derive_seed(seed, "np.random"))
        self._swaps: list[tuple[Callable[[], Any], Callable[[Any], Any], Any, Any]] = []
        crawl.add("np.random", np.random.Generator(self.bits))
        if "random" in used:
            crawl.add("random", own := random.Random(derive_seed(seed, "random")))
            self._swaps.append((random.getstate, random.setstate, own.getstate, own.setstate))
        if "torch" in used and (torch := sys.modules.get("torch")):
            its = torch.Generator().manual_seed(derive_seed(seed, "torch"))
            crawl.add("torch", its)
            swap = torch.get_rng_state, torch.set_rng_state, its.get_state, its.set_state
            self._swaps.append(swap)

    def __enter__(self) -> None:
        self._outer = get_bit_generator(), [get() for get, *_ in self._swaps]
        set_bit_generator(self.bits)
        for _, put, get_own, _ in self._swaps:
            put(get_own())

    def __exit__(self, *error: object) -> None:
        set_bit_generator(self._outer[0])
        for (get, put, _, put_own), outer in zip(self._swaps, self._outer[1], strict=True):
            put_own(get())
            put(outer)

    def around(self, step: EnvStep) -> tuple[EnvStep, np.random.BitGenerator | None]:
        """`step` with Python's and torch's streams, and NumPy's for the caller to set, if any."""

        def step_with_streams(action: Any) -> Any:
            with self:
                return step(action)

        return step_with_streams if self._swaps else step, self.bits if self.may_draw else None
