"""Acting for all agents of multi-agent envs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlkit.envs.adapters.team import ABSENT, NEW
from rlkit.types import Actor, Infos


def _mapped(infos: Infos, change: Callable[[np.ndarray], np.ndarray]) -> Infos:
    return {k: _mapped(v, change) if isinstance(v, dict) else change(v) for k, v in infos.items()}


class TeamActor(Actor):
    """One actor for all agents, or one for each. An actor sees its agents as so many envs.

    The infos of actor i are under `str(i)`, with the shape (steps, its agents, ...).
    """

    def __init__(self, actors: Sequence[Actor], n_agents: int) -> None:
        self.actors, self.n_agents = actors, n_agents
        self.size = n_agents // len(actors)
        self.noise_dim = self.size * sum(actor.noise_dim for actor in actors)
        self.may_diverge = any(actor.may_diverge for actor in actors)
        self.global_generators = frozenset().union(*(actor.global_generators for actor in actors))
        self.why_untraced = next(filter(None, (actor.why_untraced for actor in actors)), None)

    def _lanes(self, envs: np.ndarray) -> np.ndarray:
        return (envs[:, None] * self.size + np.arange(self.size)).ravel()

    def _lane(self, env: int, agent: int) -> tuple[Actor, int]:
        return self.actors[agent // self.size], env * self.size + agent % self.size

    def start(self, envs: np.ndarray) -> None:
        for actor in self.actors:
            actor.start(self._lanes(envs))

    def begin_episode(self, env: int, state: Any = None) -> None:
        for agent, agent_state in enumerate(state or ()):
            if agent_state is not None:
                actor, lane = self._lane(env, agent)
                actor.begin_episode(lane, agent_state)

    def state_of(self, env: int) -> Any:
        lanes = (self._lane(env, agent) for agent in range(self.n_agents))
        return [actor.state_of(lane) for actor, lane in lanes]

    def draw_noise(self, rng: Any, n: int) -> np.ndarray:
        draws = [actor.draw_noise(rng, n) for actor in self.actors for _ in range(self.size)]
        return np.concatenate(draws, 1)

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        n, rows = len(obs), obs.reshape(len(obs), self.n_agents, -1)
        status = rows[:, :, -1]
        for row, agent in np.argwhere(status == NEW).tolist():
            actor, lane = self._lane(int(envs[row]), agent)
            actor.begin_episode(lane)
        # An absent agent's own row may mask every action, so it is shown a present one's.
        shown = np.where(status == ABSENT, status.argmax(1)[:, None], np.arange(self.n_agents))
        rows = rows[np.arange(n)[:, None], shown, :-1]

        actions, infos, start = [], {}, 0
        for index, actor in enumerate(self.actors):
            its_obs = rows[:, index * self.size : (index + 1) * self.size].reshape(
                n * self.size, -1
            )
            stop = start + self.size * actor.noise_dim
            its_noise = noise[:, start:stop].reshape(n * self.size, actor.noise_dim)
            chosen, its_infos = actor.act(its_obs, its_noise, self._lanes(envs))
            actions.append(chosen.reshape(n, -1))
            infos[str(index)], start = _mapped(its_infos, self._by_step), stop
        return np.concatenate(actions, 1), infos

    def _by_step(self, column: np.ndarray) -> np.ndarray:
        return column.reshape(-1, self.size, *column.shape[1:])

    def finish(self, infos: Infos) -> Infos:
        finished = {}
        for index, actor in enumerate(self.actors):
            flat = _mapped(infos[str(index)], lambda c: c.reshape(-1, *c.shape[2:]))
            finished[str(index)] = _mapped(actor.finish(flat), self._by_step)
        return finished
