"""All the envs of one sampler, in the units that a worker can hold: single envs, or shards."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rlkit.checks import InputError
from rlkit.envs.adapters.env_list import EnvList
from rlkit.envs.adapters.vector_env import VectorEnvBatch
from rlkit.envs.batch import EnvBatch
from rlkit.envs.copies.held import HeldEnvs
from rlkit.envs.copies.shard import Shard
from rlkit.envs.copies.single import EnvCopy
from rlkit.envs.copies.spares import building, probe
from rlkit.envs.layers import env_method
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.vector import Registration, parameters_of_source


@dataclass(frozen=True)
class EnvSet:
    recipe: EnvRecipe
    n_envs: int
    purpose: str = "sampling"
    is_on_workers: bool = False
    is_trusted: bool = True  # whether the saved states of the envs may hold code
    share: range | None = None  # the envs of this learner, if it does not step them all

    @cached_property
    def _edges(self) -> list[int]:
        """The first env of each unit, and the end of the last. A shard is also cut at a share's."""
        n = min(self.recipe.origin.n_shards or self.n_envs, self.n_envs)
        edges = (number * self.n_envs // n for number in range(n))
        own = self.share or range(self.n_envs)
        return [own.start, *(edge for edge in edges if edge in own[1:]), own.stop]

    @property
    def n_units(self) -> int:
        return len(self._edges) - 1

    def build(self, number: int, seed: int) -> EnvCopy | Shard:
        which = f"copy {number + 1} of {self.n_units} for {self.purpose}"
        with building(self.recipe.origin.name, which, may_have_rivals=self.is_on_workers):
            first, stop = self._edges[number : number + 2]
            if not self.recipe.origin.n_shards:
                return EnvCopy(self.recipe, first, seed)
            return Shard(self.recipe, range(first, stop), seed)


def batches_of(units: list[EnvCopy | Shard]) -> list[HeldEnvs]:
    """Single envs are stepped together, and each shard by itself."""
    copies = [unit for unit in units if isinstance(unit, EnvCopy)]
    return [EnvList(copies)] if copies else [unit for unit in units if isinstance(unit, Shard)]


def with_time_limit(recipe: EnvRecipe, limit: int | None) -> EnvRecipe:
    """A recipe whose episodes can be ended after `limit` steps, as those of single envs always can.

    A vector env's id is given the limit. Any other must be able to reset single rows.
    """
    origin = recipe.origin
    if not origin.n_shards or limit is None or limit >= (recipe.spec.max_path_length or limit + 1):
        return recipe
    if recipe.is_simulator:  # it can be cut only in evaluation, which its shard checks
        return recipe
    is_id = isinstance(origin.source, Registration)
    if is_id and "max_episode_steps" in parameters_of_source(origin.source):
        kwargs = origin.kwargs | {"max_episode_steps": limit}
        return replace(recipe, origin=replace(origin, kwargs=kwargs))
    with probe(origin, n_rows=2) as env:
        if not isinstance(env, EnvBatch):
            batch = VectorEnvBatch(env, recipe.spec)
            batch.reset_all(None, None)
            batch.reset_through_mask(np.array([0]), None)
    return recipe


def rows_of_instance(recipe: EnvRecipe, n_learners: int = 1) -> int | None:
    """The number of envs that a sampler must have, if the recipe holds a vector env itself.

    Each of several learners has made its own, which is its share of the envs.
    """
    origin = recipe.origin
    return n_learners * env_method(origin.source, "num_envs") if origin.is_vector_instance else None


def check_n_envs(recipe: EnvRecipe, n_envs: int, n_learners: int = 1) -> int:
    """The number of envs to build. It is rounded up until each learner has each task as often."""
    if recipe.tasks:
        return n_envs + -n_envs % (len(recipe.tasks) * n_learners)
    if (n_rows := rows_of_instance(recipe, n_learners)) not in (None, n_envs):
        whose = "the vector env has" if n_learners == 1 else "the learners' vector envs have"
        raise InputError(
            f"{whose} {n_rows} rows, but n_envs is {n_envs}; pass n_envs={n_rows}, or give "
            "make_vec_env a function of num_envs"
        )
    if n_envs < n_learners:
        raise InputError(f"n_envs is {n_envs}; raise it to n_learners, {n_learners}")
    return n_envs
