"""The covariance matrix adaptation evolution strategy (Hansen, 2016), from the package `cma`.

    w_i ~ N(mean, sigma^2 C)

The mean moves to a weighted mean of the better half, C grows along their steps, and sigma grows
while successive steps agree. The policy's weights are the mean.
"""

import copy
from numbers import Number
from typing import Any

import numpy as np

from rlkit import logger
from rlkit.algos.population import PopulationSearch
from rlkit.checks import check_bool, import_extra
from rlkit.training.settings import setting

_MAX_FULL_WEIGHTS = 1000


class CMAES(PopulationSearch):
    """Searches with a Gaussian over the policy's weights, whose shape and size it adapts.

    diagonal: learn only each weight's variance. This is the default above 1,000 weights, since a
        full covariance needs memory and time that grow with the square of their number.
    """

    diagonal: bool = setting()

    def __init__(
        self, env: Any, policy: Any, *, diagonal: bool | None = None, **kwargs: Any
    ) -> None:
        import_extra("cma")
        super().__init__(env, policy, **kwargs)
        is_large = len(policy.get_param_values()) > _MAX_FULL_WEIGHTS
        self.diagonal = is_large if diagonal is None else check_bool("diagonal", diagonal)

    def init_opt(self) -> None:
        mean = self.policy.get_param_values()
        self.search = Strategy(mean, self.weight_std, self.population_size, self.diagonal)

    def draw_population(self, rng: np.random.Generator) -> np.ndarray:
        self.search.rng, es = rng, self.search.es
        es.mean = self.policy.get_param_values().astype(float)  # a callback may have moved them
        logger.record_tabular("WeightStd", es.stds.mean())
        return np.array(es.ask())

    def update_search(self, population: np.ndarray, returns: np.ndarray) -> np.ndarray:
        self.search.es.tell(list(population), (-returns).tolist())
        return self.search.es.mean


class Strategy:
    """`es` is cma's strategy, which here draws from `rng`, writes no files and prints nothing.

    Its state is stored as numbers and arrays, because a pickle would make a resume need trust.
    """

    _not_saved = ("es", "rng")
    rng: np.random.Generator

    def __init__(self, mean: np.ndarray, std: float, size: int, diagonal: bool) -> None:
        cma = import_extra("cma")
        options: dict[str, Any] = {"popsize": size, "CMA_diagonal": diagonal, "verbose": -9}
        options |= {"randn": self._draw, "seed": np.nan}
        # These three would keep state in further objects.
        options |= {"CMA_mirrors": 0, "AdaptSigma": cma.sigma_adaptation.CMAAdaptSigmaCSA}
        options |= {"conditioncov_alleviate": False}
        self.es = cma.CMAEvolutionStrategy(mean.astype(float), std, options)

    def _draw(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape)

    def _parts(self) -> list[dict[str, Any]]:
        return list(map(vars, (self.es, self.es.sm, self.es.sigma_vec, self.es.adapt_sigma)))

    def state_dict(self) -> dict[str, Any]:
        kinds = Number, np.ndarray
        parts = [{k: v for k, v in part.items() if isinstance(v, kinds)} for part in self._parts()]
        return {"parts": copy.deepcopy(parts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["parts"][0]["countiter"]:  # cma sets some of its constants in its first round
            self.rng = np.random.default_rng(0)
            self.es.tell(self.es.ask(), list(range(self.es.popsize)))
        for part, saved in zip(self._parts(), copy.deepcopy(state["parts"]), strict=True):
            part.update(saved)
