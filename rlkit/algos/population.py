"""What CEM and CMA-ES share: scoring a population of weight vectors by their returns."""

from typing import Any, ClassVar

import numpy as np

from rlkit.checks import InputError, check_bool, check_int, check_positive
from rlkit.data.episodes import EpisodeTracker
from rlkit.data.paths import PathBatch
from rlkit.envs.recipe import make_env
from rlkit.run.seeds import derive_generator
from rlkit.samplers.teams import check_opponent
from rlkit.training.columns import record_episodes, timed
from rlkit.training.loop import TrainingLoop
from rlkit.training.processing import update_obs_stats
from rlkit.training.settings import setting
from rlkit.training.signature import refuse_arguments
from rlkit.types import Path, SamplesData


class PopulationSearch(TrainingLoop):
    """Draws weights around the policy's, lets each set play, and moves the policy to the better.

    A subclass writes `draw_population` and `update_search`.

    population_size: the sets of weights, called members, that play in an iteration.
    paths_per_member: the whole episodes that each member plays, of each task if there are several.
    weight_std: the first standard deviation of the members' weights.
    deterministic: whether the members act without noise.
    discount: that of the returns by which the members are ranked.
    n_envs: a multiple of population_size. By default each member has one env.
    """

    allows_several_learners = False
    refused_arguments: ClassVar = dict.fromkeys(
        ("batch_size", "whole_paths"), "each member plays paths_per_member whole episodes"
    )
    policy: Any  # it has `get_param_values` and `set_param_values`
    population_size: int = setting()

    def __init__(
        self,
        env: Any,
        policy: Any,
        *,
        population_size: int = 32,
        paths_per_member: int = 1,
        weight_std: float = 0.5,
        deterministic: bool = True,
        discount: float = 1.0,
        n_envs: int | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_arguments(self.refused_arguments, kwargs)
        self.population_size = check_int("population_size", population_size, at_least=3)
        self.paths_per_member = check_int("paths_per_member", paths_per_member)
        self.weight_std = check_positive("weight_std", weight_std)
        self.deterministic = check_bool("deterministic", deterministic)
        env = make_env(env)
        least = self.population_size * (len(env.tasks) or 1)
        if (n_envs := least if n_envs is None else check_int("n_envs", n_envs)) % least:
            raise InputError(f"n_envs must be a multiple of {least}, to give each member as many")
        super().__init__(env, policy, discount=discount, n_envs=n_envs, **kwargs)
        if env.agents and check_opponent(self.eval_opponent, env) is not None:
            raise InputError(
                f"in {env.origin.name} each member would play against itself, and that return does "
                "not say how well it plays; use PPO or DQN, or an env that holds the opponent. If "
                "the agents cooperate, pass eval_opponent='self'"
            )
        has_methods = hasattr(policy, "get_param_values") and hasattr(policy, "set_param_values")
        if not (has_methods and len(policy.get_param_values())):
            raise InputError(
                f"{type(self).__name__} needs a policy with trainable weights, which it reads by "
                f"get_param_values and sets by set_param_values; {type(policy).__name__} has none"
            )

    def draw_population(self, rng: np.random.Generator) -> np.ndarray:
        """Return the members' weights, (population_size, n_weights)."""
        raise NotImplementedError

    def update_search(self, population: np.ndarray, returns: np.ndarray) -> np.ndarray:
        """Learn from the members' `returns`, (population_size,), and give the policy's weights."""
        raise NotImplementedError

    def run_iteration(self, itr: int) -> SamplesData:
        """Let a new `population` play, and update the search and the policy from its returns."""
        self.population = self.draw_population(derive_generator(self.seed, "population", itr))
        paths = PathBatch.from_paths(self.obtain_samples(itr))
        self._count_steps(paths)
        with timed("OptimizeTime"):
            episodes = self._episodes.add(paths, self.discount, self.env)
            record_episodes(episodes, self.log_infos)
            self.log_diagnostics(paths)
            returns = self._returns_of_members(itr, paths)
            self.policy.set_param_values(self.update_search(self.population, returns))
            update_obs_stats(self.policy, paths, self.env.agents)
        del self.population  # snapshots need not hold it
        return {"paths": paths, "episodes": episodes}

    def obtain_samples(self, itr: int) -> list[Path]:
        """Return the episodes of all members of `self.population`, from one call of the sampler."""
        n_paths = self.population_size * self.paths_per_member * (len(self.env.tasks) or 1)
        return self.sampler.obtain_samples(
            itr, n_paths=n_paths, params=self.population, deterministic=self.deterministic
        )

    def _returns_of_members(self, itr: int, paths: PathBatch) -> np.ndarray:
        """Each member's mean discounted return of the rewards to learn from, (population_size,)."""
        rewards = self._scaled(paths, self._shaped_rewards(itr, paths, paths.steps["rewards"]))
        played = EpisodeTracker().add(paths.with_steps(rewards=rewards), self.discount, self.env)
        members = played.totals["env_index"] // (self.n_envs // self.population_size)
        if not (counts := np.bincount(members, None, self.population_size)).all():
            raise InputError(f"member {counts.argmin()} has no whole episode among the paths")
        return np.bincount(members, played.totals["discounted_return"]) / counts
