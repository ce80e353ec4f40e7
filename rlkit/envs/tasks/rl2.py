"""RL² (Duan et al., 2016): several episodes of one task as one episode, called a trial.

A recurrent policy that is trained on trials learns to find out the task in its hidden state.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from rlkit.checks import InputError, check_int
from rlkit.envs.adapters.team import team_of
from rlkit.envs.batch import EnvBatch
from rlkit.envs.copies.generators import drawing_from
from rlkit.envs.layers import JoinsEpisodes, spec_of
from rlkit.envs.observation_layout import MASK_NAMES, ReadAs
from rlkit.envs.registry import EnvSource
from rlkit.envs.sources import construct
from rlkit.envs.spec import with_read_as
from rlkit.envs.tasks.contract import require_tasks, task_method
from rlkit.envs.values import (
    Options,
    Task,
    Value,
    check_step,
    read_flag,
    read_info,
    read_reset,
    read_reward,
)
from rlkit.envs.wrappers.action_scaling import NormalizedActions
from rlkit.envs.wrappers.masks import mask_columns, masked_observation, masked_space
from rlkit.run.seeds import derive_seed

# The infos of the steps that end a trial's first and last episode.
FIRST_RETURN, LAST_RETURN = TRIAL_RETURNS = "first_episode_return", "last_episode_return"
_REWARD_ADVICE = "; for a vector, give RL2Env make_env(env, reward_metric=...)"


class RL2Env(gymnasium.Wrapper, RecordConstructorArgs, JoinsEpisodes):
    """One episode of this env is a trial: `n_episodes` episodes of `env`, all of one task.

    `env` is a task env, or anything of which `make_env` makes one. Until `set_task` is called, each
    trial draws a new task. The observation is one vector: the env's own and the last action, both
    flattened; the last reward; and 1 if that step ended an episode. The last three are zeroed only
    at the start of a trial. If the env's observations hold an action mask, it is taken out of the
    vector, which is then the entry `observation` of a Dict, beside `action_mask`. `read_as`, by
    default a recipe's own, can name the entry that is the mask.

    The last action is in the env's own units. So the observations are the same whether `normalize`
    and `with_action_mask` are applied inside this wrapper or outside it.
    """

    def __init__(self, env: EnvSource, n_episodes: int, *, read_as: ReadAs = None) -> None:
        self.n_episodes = check_int("n_episodes", n_episodes)
        read_as = read_as or getattr(getattr(env, "spec", None), "read_as", None)
        RecordConstructorArgs.__init__(self, n_episodes=self.n_episodes, read_as=read_as)
        super().__init__(env := _single_env(env))
        require_tasks(env)
        self._inner = inner = with_read_as(spec_of(env), read_as)
        if inner.episodes_in_trial:
            raise InputError("the env's episodes are trials already; wrap it in RL2Env only once")
        self.max_path_length = inner.max_path_length and self.n_episodes * inner.max_path_length
        size = inner.observation_space.flat_dim + inner.action_space.flat_dim + 2
        self._mask = mask_columns(inner)
        size -= 0 if self._mask is None else inner.action_space.flat_dim
        self._vector_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.observation_space = self._vector_space
        if self._mask is not None:
            self.observation_space = masked_space(self._vector_space, env.action_space)
        self._is_set = False
        self._options: Options = None
        self._episode, self._steps, self._return = 0, 0, 0.0

    @property
    def episodes_in_trial(self) -> int:
        return self.n_episodes

    def set_task(self, task: Task) -> None:
        task_method(self.env, "set_task")(task)
        self._is_set = True

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Value, Any]:
        if not self._is_set:
            task_method(self.env, "set_task")(self._new_task(seed))
        self._episode, self._steps, self._return, self._options = 0, 0, 0.0, options
        observation, info = read_reset(self.env.reset(seed=seed, options=options))
        return self._observe(observation, None, 0.0, False), info

    def _new_task(self, seed: int | None) -> Any:
        sample_tasks = task_method(self.env, "sample_tasks")
        if seed is None:
            return sample_tasks(1)[0]
        # With the episodes' own seed, their first random numbers would repeat the task's.
        with drawing_from(self.unwrapped, derive_seed(seed, "task")):
            return sample_tasks(1)[0]

    def step(self, action: Value) -> tuple[Value, float, bool, bool, dict]:
        observation, reward, terminated, truncated, info = check_step(self.env.step(action))
        reward, info = read_reward(reward, _REWARD_ADVICE), read_info(info)
        self._steps += 1
        self._return += reward
        ended = read_flag("terminated", terminated) | read_flag("truncated", truncated)
        ended |= self._steps == self._inner.max_path_length
        if ended:
            observation, info = self._end_episode(observation, dict(info))
        # Nothing follows a trial, so it terminates even if a time limit ends its last episode.
        is_over = self._episode >= self.n_episodes
        return self._observe(observation, action, reward, ended), reward, is_over, False, info

    def _end_episode(self, observation: Value, info: dict) -> tuple[Value, dict]:
        """Begin the next episode, if there is one. The observation and the mask are then its."""
        self._episode += 1
        if self._episode == 1:
            info[FIRST_RETURN] = self._return
        if self._episode >= self.n_episodes:
            info[LAST_RETURN] = self._return
            return observation, info
        self._steps, self._return = 0, 0.0
        observation, first_info = read_reset(self.env.reset(options=self._options))
        if info or first_info:
            info = {key: value for key, value in info.items() if key not in MASK_NAMES}
            info |= {key: first_info[key] for key in MASK_NAMES if key in first_info}
        return observation, info

    def _observe(self, observation: Value, action: Value, reward: float, ended: bool) -> Value:
        n_observed = self._inner.observation_space.flat_dim
        vector = np.zeros(n_observed + self._inner.action_space.flat_dim + 2, np.float32)
        self._inner.observation_space.write_flat(vector[:n_observed], observation)
        if action is not None:
            if isinstance(self.env, NormalizedActions):
                action = self.env.action(action)
            self._inner.action_space.write_flat(vector[n_observed:-2], action)
        vector[-2], vector[-1] = reward, float(ended)
        if self._mask is None:
            return vector
        mask = (vector[self._mask] != 0).astype(np.int8)
        return masked_observation(self._vector_space, np.delete(vector, self._mask), mask)


def _single_env(env: EnvSource) -> gymnasium.Env:
    if not isinstance(env, gymnasium.Env):
        env = construct(env, {})
    if isinstance(env, gymnasium.vector.VectorEnv | EnvBatch):
        raise InputError("trials need single envs, and this is a vector env")
    if not isinstance(env, gymnasium.Env) or team_of(env):
        raise InputError("trials need a gymnasium.Env with one agent")
    return env
