"""Whether an exported policy can do without what the env's wrappers have learned."""

from contextlib import closing

import gymnasium
import numpy as np
from gymnasium.vector import VectorObservationWrapper

from rlkit.checks import InputError
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.wrappers.learned import Learned, Learners, layers_within, learned_with
from rlkit.run.seeds import isolated_globals
from rlkit.types import Policy

_N_STEPS = 20
_ALTERNATIVE = "train with the policy's normalize_obs=True instead, whose statistics are exported"


def learned_scale(policy: Policy, env: EnvRecipe | None) -> tuple[np.ndarray, np.ndarray] | None:
    """The mean and the deviation of `NormalizeObservation`, if the policy was trained with it.

    Anything else that was learned and that shows in the observations is refused.
    """
    learned = learned_with(policy) or (env.learned_by_wrappers if env else Learned())
    names = [name for name in learned.statistics if name.startswith("obs")]
    if not (names or learned.wrappers):
        return None
    if env is None:
        raise InputError(
            "the policy was trained with wrappers that keep state, so its export needs the env: "
            "pass it to export_onnx, or give `rlkit export` the run's directory"
        )
    if env.tasks:
        first, *_ = [learned_scale(policy, env.of_copy(i)) for i in range(len(env.tasks))]
        return first
    seen, normalized, learners = _play(env, learned)
    saved = learners.own_state_in(learned)
    if saved and not _agree(seen, _play(env, Learned(learned.statistics))[0]):
        wrappers = ", ".join(saved["roots"])
        raise InputError(
            f"the observations depend on what {wrappers} has learned, which an ONNX file cannot "
            f"hold; {_ALTERNATIVE}, or move that computation into the policy"
        )
    if not names:
        return None
    layer = next(layer for name, layer, _ in learners.normalizers if name == names[0])
    outer = layers_within(learners.env)
    outer = outer[outer.index(layer) + 1 :] if layer in outer else outer
    is_changed = any(
        isinstance(x, gymnasium.ObservationWrapper | VectorObservationWrapper) for x in outer
    )
    if len(names) > 1 or is_changed or not _agree(seen, normalized):
        raise InputError(
            "another wrapper changes what NormalizeObservation gives, so an ONNX file cannot hold "
            f"its statistics; make it the last wrapper that changes observations, or {_ALTERNATIVE}"
        )
    return layer.obs_rms.mean, np.sqrt(layer.obs_rms.var + layer.epsilon)


def _play(
    recipe: EnvRecipe, learned: Learned
) -> tuple[list[np.ndarray], list[np.ndarray], Learners]:
    """Take a few seeded steps, and give their observations and the first normaliser's outputs."""
    seen, normalized = [], []
    with isolated_globals(0), closing(recipe.build_untrained()) as env:
        learners = Learners(env)
        learners.take(learned, is_frozen=True)
        layer = next((x for name, x, _ in learners.normalizers if name.startswith("obs")), None)
        env.action_space.seed(0)
        observation, is_over = env.reset(seed=0)[0], False
        for _ in range(_N_STEPS):
            seen.append(np.asarray(gymnasium.spaces.flatten(env.observation_space, observation)))
            if layer is not None:
                statistics, raw = layer.obs_rms, learners.last_input()
                raw = statistics.mean if raw is None else raw
                normalized.append((raw - statistics.mean) / np.sqrt(statistics.var + layer.epsilon))
            if is_over:
                break
            observation, _, *endings, _ = env.step(env.action_space.sample())
            is_over = bool(np.any(endings))
    return seen, normalized, learners


def _agree(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    flat = [np.concatenate([np.ravel(each) for each in rows]) for rows in (first, second)]
    return flat[0].shape == flat[1].shape and np.allclose(flat[0], flat[1], atol=1e-6)
