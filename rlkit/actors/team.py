"""Acting for all agents of multi-agent envs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlkit.actors.base import ActsThroughActor, actor_for_policy
from rlkit.arrays import map_leaves
from rlkit.checks import InputError
from rlkit.envs.adapters.team import ABSENT, NEW
from rlkit.envs.spec import EnvSpec, check_fit
from rlkit.types import Actor, Array, Infos, Policy, PolicyForEachAgent, RandomSource


class TeamActor(Actor):
    """One actor for all agents, or one for each. An actor sees its agents as so many envs.

    The infos of actor i are under `str(i)`, with the shape (steps, its agents, ...).
    """

    def __init__(self, actors: Sequence[Actor], n_agents: int) -> None:
        self.actors, self.n_agents = actors, n_agents
        self.size = n_agents // len(actors)
        self.noise_dim = self.size * sum(actor.noise_dim for actor in actors)
        self.memory_dim = self.size * sum(actor.memory_dim for actor in actors)
        self.may_diverge = any(actor.may_diverge for actor in actors)
        self.global_generators = frozenset().union(*(actor.global_generators for actor in actors))
        self.why_untraced = next(filter(None, (actor.why_untraced for actor in actors)), None)

    def _slots(self, envs: np.ndarray) -> np.ndarray:
        """The numbers by which an actor knows its agents in these envs."""
        return (envs[:, None] * self.size + np.arange(self.size)).ravel()

    def start(self, envs: np.ndarray, memory: Array | None) -> None:
        if memory is None or memory.shape != (len(envs), self.memory_dim):
            memory = np.zeros((len(envs), self.memory_dim), np.float32)
        slots, stops = self._slots(envs), np.cumsum([self.size * a.memory_dim for a in self.actors])
        for actor, its_memory in zip(self.actors, np.split(memory, stops[:-1], 1), strict=True):
            actor.start(slots, its_memory.reshape(len(slots), actor.memory_dim))

    def memory(self) -> Array | None:
        memories = (actor.memory() for actor in self.actors)
        by_env = [m.reshape(-1, self.size * m.shape[1]) for m in memories if m is not None]
        return np.concatenate(by_env, 1) if by_env else None

    def draw_noise(self, rng: RandomSource, n: int) -> np.ndarray:
        draws = [actor.draw_noise(rng, n) for actor in self.actors for _ in range(self.size)]
        return np.concatenate(draws, 1)

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        n, rows = len(obs), obs.reshape(len(obs), self.n_agents, -1)
        status = rows[:, :, -1]
        for row, agent in np.argwhere(status == NEW).tolist():
            slot = envs[row : row + 1] * self.size + agent % self.size
            self.actors[agent // self.size].begin_episodes(slot)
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
            chosen, its_infos = actor.act(its_obs, its_noise, self._slots(envs))
            actions.append(chosen.reshape(n, -1))
            infos[str(index)], start = map_leaves(self._by_step, its_infos), stop
        return np.concatenate(actions, 1), infos

    def _by_step(self, column: np.ndarray) -> np.ndarray:
        return column.reshape(-1, self.size, *column.shape[1:])

    def finish(self, infos: Infos) -> Infos:
        finished = {}
        for index, actor in enumerate(self.actors):
            flat = map_leaves(lambda c: c.reshape(-1, *c.shape[2:]), infos[str(index)])
            finished[str(index)] = map_leaves(self._by_step, actor.finish(flat))
        return finished


def team_actor(policy: Policy, spec: EnvSpec, agents: Sequence[Any], deterministic: bool) -> Actor:
    """The actor for a team, from one policy that the agents share or from one for each."""
    policies = policies_by_agent(policy, agents)
    for member in policies:
        if isinstance(member, ActsThroughActor):
            check_fit("policy", member.env_spec, spec)
    return TeamActor(
        [actor_for_policy(each, spec, deterministic) for each in policies], len(agents)
    )


def policies_by_agent(policy: Policy, agents: Sequence[Any]) -> list[Policy]:
    """A policy for each of the agents, in their order, or one that all of them share."""
    if not isinstance(policy, PolicyForEachAgent):
        return [policy]
    if set(policy.by_agent) != set(agents):
        raise InputError(
            f"there are policies for the agents {list(policy.by_agent)}, but the env's are "
            f"{list(agents)}"
        )
    return [policy.by_agent[agent] for agent in agents]
