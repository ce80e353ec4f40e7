"""An env's random generators: its own, those of its spaces, and its streams of the global ones."""

import copy
import inspect
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from rlkit.envs.copies.code_scan import used_by
from rlkit.envs.copies.crawl import EnvCrawl
from rlkit.envs.layers import UserEnv, attribute_holders, layers
from rlkit.envs.vector import holds_single_envs
from rlkit.run.seeds import derive_generator, derive_seed, isolated_globals

EnvStep = Callable[[Any], Any]
_in_use: weakref.WeakValueDictionary[int, Space] = weakref.WeakValueDictionary()


def seed_spaces(env: UserEnv, seed: int) -> EnvCrawl:
    """Seed the env's spaces. One that it shares with its class or another env is copied first.

    Finding them takes a crawl of the env, which is slow, so this returns one for further use.
    """
    holders, copies = attribute_holders(env), dict[int, object]()
    for depth, holder in enumerate(holders):
        for name in ("observation_space", "action_space"):
            space = inspect.getattr_static(holder, name, None)
            if isinstance(space, Space) and (name not in vars(holder) or id(space) in _in_use):
                vars(holder)[name] = copy.deepcopy(space, copies)
                vars(holder)[name].seed(derive_seed(seed, name, depth))
    env.action_space.seed(derive_seed(seed, "actions"))
    env.observation_space.seed(derive_seed(seed, "observations"))
    crawl, is_outdated = EnvCrawl(holders[::-1]), False
    found = {"".join(x.path): x.value for x in crawl.objects.values()}
    # The crawl leaves out the attributes that are not saved.
    for path, space in (found | getattr(holders[-1], "__dict__", {})).items():
        if isinstance(space, Space):
            _in_use[id(space)] = space
            if space._np_random is None:  # noqa: SLF001  (`np_random` would seed it at random)
                space.seed(derive_seed(seed, path))
                is_outdated = True
    return EnvCrawl(holders[::-1]) if is_outdated else crawl


def seed_generators(env: UserEnv, seed: int) -> None:
    """Give the env a new `np_random`, or one to each of the envs that a vector env holds."""
    if holds_single_envs(base := layers(env)[-1]):
        base.set_attr("np_random", [derive_generator(seed, row) for row in range(env.num_envs)])
    else:
        base.np_random = derive_generator(seed)


@contextmanager
def drawing_from(env: UserEnv, seed: int) -> Iterator[None]:
    """Seed what an env draws in the block, outside its episodes, so that a resume repeats it."""
    before = (base := layers(env)[-1]).np_random
    seed_generators(env, seed)
    try:
        with isolated_globals(seed):
            yield
    finally:
        (base.set_attr if holds_single_envs(base) else base.__setattr__)("np_random", before)


class OwnGlobals:
    """An env's own streams of the global generators, so that its draws do not depend on which
    other envs share its process. Within `with`, they stand in for the process's.

    Changing NumPy's takes next to no time. Python's and torch's take microseconds, and so are
    changed only for an env whose code refers to them. gymnasium's own envs draw from none.
    The `crawl` of the env saves the streams.
    """

    def __init__(self, seed: int, crawl: EnvCrawl) -> None:
        held = (x for x in crawl.objects.values() if x.kind in ("object", "module", "function"))
        code: set[Any] = {x.value if x.kind == "function" else type(x.value) for x in held}
        used = set[str]().union(*map(used_by, code))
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
