"""The cross-entropy method, with extra noise (Szita and Lőrincz, 2006).

    w_i ~ N(mean, std^2 + extra_std^2), for each weight apart
    mean, std = the mean and the standard deviation of the elite, the w_i with the best returns

The policy's weights are the mean.
"""

import math
from typing import Any

import numpy as np

from rlkit import logger
from rlkit.algos.population import PopulationSearch
from rlkit.checks import check_positive
from rlkit.training.schedules import check_schedule, value_at
from rlkit.types import Schedule


class CEM(PopulationSearch):
    """Fits a Gaussian over the policy's weights to the best members of each population.

    elite_share: the share of the population that is fitted, rounded up.
    extra_std: noise that keeps the search from narrowing too early, or a schedule for it.
    """

    def __init__(
        self,
        env: Any,
        policy: Any,
        *,
        elite_share: float = 0.25,
        extra_std: Schedule = (0.25, 0.0),
        **kwargs: Any,
    ) -> None:
        self.elite_share = check_positive("elite_share", elite_share, at_most=1)
        self.extra_std = check_schedule("extra_std", extra_std)
        super().__init__(env, policy, **kwargs)
        self.std = np.full(len(policy.get_param_values()), self.weight_std)

    def draw_population(self, rng: np.random.Generator) -> np.ndarray:
        std = np.hypot(self.std, value_at(self.extra_std, self.progress))
        logger.record_tabular("WeightStd", std.mean())
        return rng.normal(self.policy.get_param_values(), std, (self.population_size, len(std)))

    def update_search(self, population: np.ndarray, returns: np.ndarray) -> np.ndarray:
        n_elite = math.ceil(round(self.elite_share * len(population), 9)) or 1
        elite = population[np.argsort(-returns, kind="stable")[:n_elite]]
        self.std = elite.std(0)
        return elite.mean(0)
