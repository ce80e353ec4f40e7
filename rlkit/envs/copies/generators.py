"""Seeding the random generators that an env holds: its own, and those of its spaces."""

import copy
import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from gymnasium import Space

from rlkit.envs.copies.crawl import EnvCrawl
from rlkit.envs.layers import UserEnv, attribute_holders, layers
from rlkit.envs.vector import holds_single_envs
from rlkit.run.seeds import derive_generator, derive_seed, isolated_globals

_in_use: weakref.WeakValueDictionary[int, Space] = weakref.WeakValueDictionary()


def seed_spaces(env: UserEnv, seed: int) -> None:
    """Seed the env's spaces. One that it shares with its class or another env is copied first."""
    holders, copies = attribute_holders(env), dict[int, object]()
    for depth, holder in enumerate(holders):
        for name in ("observation_space", "action_space"):
            space = inspect.getattr_static(holder, name, None)
            if isinstance(space, Space) and (name not in vars(holder) or id(space) in _in_use):
                vars(holder)[name] = copy.deepcopy(space, copies)
                vars(holder)[name].seed(derive_seed(seed, name, depth))
    env.action_space.seed(derive_seed(seed, "actions"))
    env.observation_space.seed(derive_seed(seed, "observations"))
    for found in EnvCrawl(holders[::-1]).objects.values():
        if isinstance(space := found.value, Space):
            _in_use[id(space)] = space
            if space._np_random is None:  # noqa: SLF001  (`np_random` would seed it at random)
                space.seed(derive_seed(seed, "".join(found.path)))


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
