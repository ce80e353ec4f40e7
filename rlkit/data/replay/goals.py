"""A goal env's reward and ending, for any goal."""

from collections.abc import Callable
from contextlib import closing, suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import VectorEnv

from rlkit.actors.random import trial_observations
from rlkit.arrays import map_leaves
from rlkit.checks import InputError
from rlkit.envs.copies.spares import probe
from rlkit.envs.layers import env_method, layer_with, layers
from rlkit.envs.recipe import make_env
from rlkit.envs.spaces import entries_of
from rlkit.envs.spec import EnvSpec, have_same_layout
from rlkit.envs.vector import holds_single_envs
from rlkit.types import EnvLike

_GOALS = ("achieved_goal", "desired_goal")
_METHODS = ("compute_reward", "compute_terminated")
_CONVENTION = (
    "Hindsight replay needs a goal env: one that observes a Dict with achieved_goal and "
    "desired_goal, and has compute_reward(achieved_goal, desired_goal, info)"
)
_SUCCESS_KEYS = ("is_success", "success")
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 1e-3, 1e-4  # by which a computed reward may miss a real one
_N_GOAL_PAIRS = 256  # made up, for telling whether the outcomes depend on them
_ROUNDING = 1e-6  # the share by which a stored goal may differ from the env's own


class RealSteps(NamedTuple):
    """N steps as the env gave them. The goals are flat, (N, goal_dim), and `infos` holds dicts."""

    achieved: np.ndarray
    desired: np.ndarray
    desired_before: np.ndarray
    infos: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray


class GoalFunctions:
    """A goal env's `compute_reward` and `compute_terminated`, for flat goals (N, goal_dim).

    They are the methods of a copy of the env that is never stepped, and is closed.
    `achieved` and `desired` are the goals' columns in a flat observation.
    """

    _methods: dict[str, Callable[..., Any] | None] | None = None
    takes_batches = True  # until a real step shows that the methods misread a batch

    def __init__(self, env: EnvLike) -> None:
        if env is None or isinstance(env, EnvSpec):
            raise InputError("HindsightReplay needs the env itself, whose compute_reward it calls")
        self.env = env = make_env(env)
        if env.tasks:
            raise InputError("hindsight replay needs one compute_reward, and so a single task")
        space = env.observation_space
        keys = space.keys() if isinstance(space, spaces.Dict) else ()
        lacks = [f"the observation {key!r}" for key in _GOALS if key not in keys]
        lacks += ["compute_reward"] * (self._method("compute_reward") is None)
        if lacks:
            raise InputError(f"{_CONVENTION}. {env.origin.name} lacks {' and '.join(lacks)}")
        if not have_same_layout(*(space[key] for key in _GOALS)):
            achieved, desired = (space[key] for key in _GOALS)
            raise InputError(
                f"an achieved goal must be able to take the desired one's place, but they lie in "
                f"{achieved} and {desired}"
            )
        self.achieved, self.desired = map(dict(entries_of(space)).__getitem__, _GOALS)
        self._space = space["achieved_goal"]

    @property
    def knows_endings(self) -> bool:
        return self._method("compute_terminated") is not None

    def rewards(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        """The reward of each step for these goals, (N,). `infos` holds a dict for each step."""
        rewards = self._ask("compute_reward", achieved, desired, infos).astype(np.float32)
        if not np.isfinite(rewards).all():
            raise InputError("the env's compute_reward gave a nan or infinite reward")
        return rewards

    def endings(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        """Whether each step ends its episode for these goals, (N,).

        Without `compute_terminated`, it does if its reward is that of standing on the goal.
        """
        if self.knows_endings:
            return self._ask("compute_terminated", achieved, desired, infos).astype(bool)
        return self.rewards(achieved, desired, infos) == self.rewards(desired, desired, infos)

    def check(self, steps: RealSteps) -> None:
        """Refuse an env whose methods do not give what happened in these steps."""
        if self._disagreement(steps):
            self.takes_batches = False
            if cause := self._disagreement(steps):
                self.takes_batches = True
                raise InputError(
                    f"hindsight replay would give relabelled steps wrong outcomes: {cause}. "
                    "Whatever changes the rewards, the endings or the goals, such as a wrapper or "
                    "shape_rewards, must change that method to match. Of the info, the method "
                    "gets only the numbers, as floats if some steps lack them"
                )

    def _disagreement(self, steps: RealSteps) -> str | None:
        """How the methods contradict a real step, or None if they agree with all.

        A step may agree under the goal from after or before it, within float32's rounding.
        """
        cause = None
        for is_before, rounding in product((False, True), (0, 1, -1)):
            achieved, desired = steps.achieved, steps.desired_before if is_before else steps.desired
            towards = _ROUNDING * (abs(achieved) + abs(desired)) * np.sign(desired - achieved)
            asked = achieved + rounding * towards, desired, steps.infos
            rewards = self.rewards(*asked)
            is_wrong = ~np.isclose(rewards, steps.rewards, _RELATIVE_ERROR, _ABSOLUTE_ERROR)
            if is_wrong.any():
                computed, real = rewards[is_wrong][0], steps.rewards[is_wrong][0]
                cause = cause or f"compute_reward gives {computed:g} for a step that got {real:g}"
            if self.knows_endings:
                is_wrong |= self.endings(*asked) & ~steps.terminals
            if not is_wrong.any():
                return None
            steps = RealSteps(*(column[is_wrong] for column in steps))
        return cause or "compute_terminated ends an episode where the env went on"

    def refuse_goals_in_infos(self, steps: RealSteps) -> None:
        """Refuse methods that judge by the info, which describes only the real goal."""
        goals = steps.achieved, steps.desired
        flipped = [
            info | {key: np.logical_not(info[key]) for key in _SUCCESS_KEYS if key in info}
            for info in steps.infos
        ]
        if (self._outcomes(*goals, steps.infos) != self._outcomes(*goals, np.array(flipped))).any():
            cause = "read the success in the info, which says nothing of a relabelled goal"
        elif not self._heeds_goals(steps):
            cause = "give the same for every goal, so relabelled steps would keep their outcomes"
        else:
            return
        raise InputError(
            f"the env's compute_reward or compute_terminated {cause}; compute success and "
            "distances from the arguments achieved_goal and desired_goal"
        )

    def _heeds_goals(self, steps: RealSteps) -> bool:
        """Whether the outcomes depend on the goals.

        The infos are varied too, since a goal may count only once an object is grasped, say.
        """
        rng = np.random.default_rng(0)
        made_up = trial_observations(self._space, [0, 1, 2, 3, 4])
        pool = np.concatenate([steps.achieved[:5], steps.desired[:5], made_up])
        achieved, desired = rng.choice(pool, (2, _N_GOAL_PAIRS))
        infos = np.array([_varied(info, rng) for info in rng.choice(steps.infos, _N_GOAL_PAIRS)])
        with suppress(Exception), np.errstate(all="ignore"):  # it need not take made-up values
            on_goal = self._outcomes(achieved, achieved, infos)
            return bool((self._outcomes(achieved, desired, infos) != on_goal).any())
        return True

    def _outcomes(self, *asked: np.ndarray) -> np.ndarray:
        return np.stack([self.rewards(*asked), self.endings(*asked)])

    def _ask(
        self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray
    ) -> np.ndarray:
        """Call one of the env's methods on N steps, as a batch or else one by one.

        The convention asks for methods that take batches, but many are written for one step.
        Those fail on a batch, or give one answer for all of it.
        """
        method, n = self._method(name), len(infos)
        assert method is not None
        # With as many steps as a goal has numbers, a sum along the wrong axis would pass.
        rows = np.arange(n + (n == achieved.shape[1])) % n
        goals = [self._space.unflatten_n(flat[rows]) for flat in (achieved, desired)]
        with suppress(Exception):
            if (
                self.takes_batches
                and np.shape(answers := method(*goals, infos[rows])) == rows.shape
            ):
                return np.asarray(answers)[:n]
        try:
            return np.array([method(*step) for step in zip(*goals, infos, strict=False)]).reshape(n)
        except Exception as error:
            error.add_note(f"It was raised when hindsight replay called the env's {name}.")
            raise

    def _method(self, name: str) -> Callable[..., Any] | None:
        if self._methods is None:
            with probe(self.env.origin) as env:
                self._methods = {name: _method_of(env, name) for name in _METHODS}
        return self._methods[name]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_methods": None}


def _varied(info: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """An info whose entries are each as they were, or 0, or 1."""
    return map_leaves(
        lambda x: (x, np.zeros_like(x)[()], np.ones_like(x)[()])[rng.integers(3)], info
    )


def _method_of(env: Env | VectorEnv, name: str) -> Callable[..., Any] | None:
    """The env's method of this name, or None. A vector env may lend that of its single envs."""
    if not isinstance(env, VectorEnv):
        method = env_method(env, name)  # gymnasium-robotics' base class has placeholders
        return None if getattr(method, "__isabstractmethod__", False) else method
    holder, base = layer_with(env, name), layers(env)[-1]
    if holder is not None or not holds_single_envs(base):
        return getattr(holder, name, None)
    with closing(base.env_fns[0]()) as row:
        return _method_of(row, name)
