"""The rewards and the endings of imagined steps, which the models do not learn."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rlkit.actors.random import trial_observations
from rlkit.algos.model_based.known_envs import KNOWN_RULES, approximation_error, known_rules
from rlkit.arrays import as_array, copied, on_host
from rlkit.checks import InputError
from rlkit.data.paths import PathBatch
from rlkit.envs.bounds import centre_and_radius
from rlkit.envs.copies.spares import probe
from rlkit.envs.layers import layers
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spaces import flat_space
from rlkit.run.stable_names import is_ours
from rlkit.types import Path

BLEW_UP = "blew_up"  # the info of an imagined step whose prediction was refused
_TRANSITION_KEYS = ("observations", "actions", "rewards", "terminals", "timesteps")

# How far computed outcomes may lie from real ones. docs/model-based.md states these.
_EXACT_ERROR = 1e-3  # of a reward that must be exact, absolute plus relative, but on rare steps
_RARE_SHARE = 0.01
_SPREAD_SHARE = 0.5  # any reward's root mean square error, over the real rewards' deviation
_BIAS_SHARE = 0.1  # its mean error, over the real rewards' root mean square
_STANDARD_ERRORS = 5  # beyond which an error's correlation is no accident of the env's noise
_ENDINGS_SHARE = 0.1  # steps with the wrong ending, over the real terminations

_WHAT_TO_WRITE = """
    def reward(observations, actions, next_observations):  # NumPy arrays with N flat rows
        return next_observations[:, 0] - 0.1 * (actions**2).sum(1)  # (N,)

    def done(next_observations):  # only if the task can end before its time limit
        return abs(next_observations[:, 1]) > 0.2  # (N,)
"""


class TaskRules:
    """The reward and done functions: those given, or else the env's, or else known_envs.py's."""

    is_under_wrappers = False  # whether the reward is a method of a layer that the user has wrapped

    def __init__(self, env: EnvRecipe, reward_fn: Any, done_fn: Any) -> None:
        if env.agents:
            raise InputError(f"learned models stand in for one agent's env, not {env.origin.name}")
        self.action_space = env.action_space
        if reward_fn is None or done_fn is None:
            found = _rules_of(env)
            self.is_under_wrappers = reward_fn is None and found.get("is_under_wrappers", False)
            reward_fn, done_fn = reward_fn or found.get("reward"), done_fn or found.get("done")
        if reward_fn is None:
            raise InputError(
                f"imagined steps need rewards, and rlkit does not know those of {env.origin.name}. "
                "Write functions like these, and pass them as reward_fn and done_fn, or make them "
                f"methods of the env:\n{_WHAT_TO_WRITE}"
            )
        self.reward_fn, self.done_fn = reward_fn, done_fn
        spaces = env.observation_space, env.action_space
        obs, actions = (trial_observations(space, [0, 1, 2, 3, 4]) for space in spaces)
        self._answers(obs, actions, obs[::-1].copy())

    def outcomes(
        self, obs: np.ndarray, actions: np.ndarray, next_obs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rewards (N,), and whether the task ends (N,), for actions as the policy drew them."""
        rewards, endings = self._answers(obs, actions, next_obs)
        if not np.isfinite(rewards).all():
            row = np.isfinite(rewards).argmin()
            raise InputError(
                f"the reward function gave {rewards[row]} for the next observation {next_obs[row]}"
                "; it must be finite even for predictions that the real env could not give"
            )
        return rewards, endings

    def _answers(
        self, obs: np.ndarray, actions: np.ndarray, next_obs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        actions = actions.copy()
        for leaf, columns in self.action_space.leaves():
            if hasattr(leaf, "low"):  # the env would get them clipped, and perhaps rounded
                given = leaf.to_values(actions[:, columns], clip=True)
                actions[:, columns] = given.reshape(len(actions), -1)
        rewards = _ask("reward", self.reward_fn, obs.copy(), actions, next_obs.copy())
        endings = _ask("done", self.done_fn or never_done, next_obs.copy())
        return rewards.astype(float), endings.astype(bool)

    def check_rewards(self, paths: Sequence[Path], earlier: Sequence[Path] = ()) -> None:
        """Refuse a reward function that does not give what the env gave in new real paths.

        An approximation is judged on the `earlier` paths too, so that one batch decides nothing.
        """
        paths = PathBatch.from_paths(paths)
        if (known := _known_rules_behind(self.reward_fn)) is not None or self.is_under_wrappers:
            real, obs, actions, next_obs = _steps_of(paths)
            error = 0 if known is None else approximation_error(known, obs, next_obs, paths)
            if error is not None:
                computed = self.outcomes(obs, actions, next_obs)[0] - error
                n_off = (~np.isclose(computed, real, _EXACT_ERROR, _EXACT_ERROR)).sum()
                if n_off > max(1, _RARE_SHARE * len(real)):
                    raise _wrong_rewards(computed, real)
        real, *steps = _steps_of(
            PathBatch.join([PathBatch.from_paths(earlier), transitions_of(paths)])
        )
        computed = self.outcomes(*steps)[0]
        errors, size = computed - real, np.sqrt(np.mean(real**2))
        is_wide = np.sqrt(np.mean(errors**2)) > max(_SPREAD_SHARE * real.std(), _RARE_SHARE * size)
        bias = abs(errors.mean()) - 3 * errors.std() / np.sqrt(len(errors))
        if bias > _BIAS_SHARE * size or (is_wide and not _is_noise(errors, computed, *steps)):
            raise _wrong_rewards(computed, real)

    def check_endings(self, paths: Sequence[Path], time_limit: int | None) -> None:
        """Refuse a `done` function, or the lack of one, that these real paths contradict."""
        paths = PathBatch.from_paths(paths)
        endings = self.outcomes(*_steps_of(paths)[1:])[1]
        terminals, timesteps = (on_host(paths.steps[key]) for key in ("terminals", "timesteps"))
        counts = timesteps + 1 != time_limit  # an imagined path ends there in any case
        n_wrong, n_real = (endings != terminals)[counts].sum(), terminals[counts].sum()
        if n_wrong > max(1, _ENDINGS_SHARE * n_real):
            raise InputError(
                f"imagined paths would not end where the env's episodes do: {n_wrong} real steps "
                f"get the wrong ending, and {n_real} have terminated. Pass a done_fn that agrees "
                "with the env and its wrappers"
            )


def never_done(next_obs: np.ndarray) -> np.ndarray:
    return np.zeros(len(next_obs), bool)


def blown_up(paths: PathBatch) -> np.ndarray:
    """Whether each imagined path ended because a prediction blew up, (P,)."""
    flags = paths.steps["env_infos"].get(BLEW_UP)
    return np.zeros(len(paths), bool) if flags is None else on_host(flags)[paths.stops - 1] == 1


def transitions_of(paths: PathBatch) -> PathBatch:
    """Copy what the models learn from into a batch of NumPy arrays."""
    steps = paths.steps
    return PathBatch.from_arrays(
        {key: copied(on_host(steps[key])) for key in _TRANSITION_KEYS},
        on_host(paths.lengths),
        {"last_observation": copied(on_host(paths.last_observations))},
    )


def _steps_of(paths: PathBatch) -> list[np.ndarray]:
    """The rewards, the observations, the actions and the next observations, each with N rows."""
    steps = paths.steps
    columns = [steps[key] for key in ("rewards", "observations", "actions")]
    return [on_host(column) for column in (*columns, paths.next_rows("observations"))]


def _is_noise(errors: np.ndarray, *columns: np.ndarray) -> bool:
    """Whether errors (N,) are those of a noisy reward's expectation: most steps have one, and it is
    correlated neither with the last step's, nor with any of the columns or their squares."""
    features = np.column_stack([np.roll(errors, 1), *columns])
    features = features - features.mean(0)
    features = np.hstack([features, features**2 - features.var(0), np.ones((len(errors), 1))])
    products = features * errors[:, None]
    is_correlated = abs(products.sum(0)) > _STANDARD_ERRORS * np.linalg.norm(products, axis=0)
    return bool(np.median(abs(errors)) > _EXACT_ERROR * errors.std()) and not is_correlated.any()


def _known_rules_behind(reward_fn: Any) -> Any:
    """The object of known_envs.py whose reward this is, or None."""
    method = reward_fn.reward_fn if isinstance(reward_fn, _OnRawActions) else reward_fn
    owner = getattr(method, "__self__", None)
    return owner if type(owner) in KNOWN_RULES.values() else None


def _wrong_rewards(computed: np.ndarray, real: np.ndarray) -> InputError:
    worst = abs(computed - real).argmax()
    n_off = (~np.isclose(computed, real, _EXACT_ERROR, _EXACT_ERROR)).sum()
    return InputError(
        "imagined steps would get other rewards than real ones, so the policy would learn another "
        f"task: {n_off} of {len(real)} real steps are off by more than 0.001 plus 0.1%, and one "
        f"that got {real[worst]:.4g} would get {computed[worst]:.4g}. Pass a reward_fn that agrees "
        "with the env and its wrappers; to learn from other rewards on purpose, override "
        "shape_rewards"
    )


def _ask(name: str, function: Any, *batches: np.ndarray) -> np.ndarray:
    n = len(batches[0])
    try:
        answers = as_array(function(*batches))
    except Exception as error:
        shapes = ", ".join(str(batch.shape) for batch in batches)
        error.add_note(f"It was raised by the {name} function, on batches of the shapes {shapes}.")
        raise
    if answers.shape not in ((n,), (n, 1)):
        raise InputError(
            f"the {name} function must give one value for each of {n} rows, not the shape "
            f"{answers.shape}:\n{_WHAT_TO_WRITE}"
        )
    return answers.reshape(n)


def _rules_of(env: EnvRecipe) -> dict[str, Any]:
    """Find the env's `reward` and `done`, and whether that reward `is_under_wrappers`."""
    with probe(env.origin) as copy:
        found = layers(copy)
        if rows := getattr(found[-1], "envs", None):
            found += layers(rows[0])
        rules = known_rules(found[-1], env.observation_space.flat_dim)
        for layer in reversed(found):
            for name, n_arguments in ("reward", 3), ("done", 1):
                if _takes(method := getattr(layer, name, None), n_arguments):
                    rules[name] = method
                    if name == "reward":
                        outer = found[: list(map(id, found)).index(id(layer))]
                        rules["is_under_wrappers"] = not all(map(_keeps_rewards, outer))
    if "reward" in rules and (raw := env.spec.raw_action_space) is not None:
        rules["reward"] = _OnRawActions(rules["reward"], env.action_space, raw)
    return rules


def _keeps_rewards(layer: Any) -> bool:
    """Whether it is rlkit's own, or one of those that gymnasium's `make` and `make_vec` add."""
    kinds = TimeLimit, OrderEnforcing, PassiveEnvChecker, SyncVectorEnv
    return type(layer) in kinds or is_ours(type(layer))


def _takes(function: Any, n_arguments: int) -> bool:
    """Whether a function takes so many arguments. A reward wrapper's `reward` takes just one."""
    with suppress(TypeError, ValueError):
        return bool(inspect.signature(function).bind(*[None] * n_arguments))
    return False


class _OnRawActions:
    """Gives the env's own reward function the actions as they were before `normalize`."""

    def __init__(self, reward_fn: Any, unit_space: Any, raw_space: Any) -> None:
        self.reward_fn = reward_fn
        self.centre, self.radius = np.zeros(unit_space.flat_dim), np.ones(unit_space.flat_dim)
        for leaf, columns in flat_space(raw_space).leaves():
            if hasattr(leaf, "low"):
                self.centre[columns], self.radius[columns] = map(np.ravel, centre_and_radius(leaf))

    def __call__(self, obs: np.ndarray, actions: np.ndarray, next_obs: np.ndarray) -> Any:
        return self.reward_fn(obs, self.centre + self.radius * actions, next_obs)
