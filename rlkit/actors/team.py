"""Acting for all agents of multi-agent envs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlkit.actors.base import ActorWrapper, ActsThroughActor, actor_for_policy
from rlkit.actors.random import trial_observations
from rlkit.arrays import map_leaves
from rlkit.checks import InputError
from rlkit.envs.adapters.infos import take_rows
from rlkit.envs.adapters.team import ABSENT, NEW
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import EnvSpec, check_fit
from rlkit.envs.wrappers.masks import mask_columns
from rlkit.types import Actor, Array, Infos, Policy, PolicyForEachAgent, RandomSource


@dataclass
class Lineup(PolicyForEachAgent):
    """A policy for each agent. The `noisy` agents draw their actions even if the others do not."""

    by_agent: dict[Any, Any]
    noisy: frozenset[Any] = frozenset()


class _PaddedActor(ActorWrapper):
    """Acts for an agent whose flat values are the first columns of a team's longer rows."""

    def __init__(self, inner: Actor, spec: EnvSpec, padded: EnvSpec) -> None:
        super().__init__(inner)
        self._space, self._action_dim = spec.observation_space, padded.action_space.flat_dim
        self.stand_in = np.zeros(padded.observation_space.flat_dim, np.float32)  # if it is absent
        self.stand_in[: self._space.flat_dim] = trial_observations(self._space, [0])[0]
        self.stand_in[mask_columns(spec) or slice(0)] = 1

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        own = obs[:, : self._space.flat_dim].astype(self._space.flat_dtype)
        chosen, infos = self.inner.act(own, noise, envs)
        actions = np.zeros((len(obs), self._action_dim), np.float32)
        actions[:, : chosen.shape[1]] = chosen
        return actions, infos


class TeamActor(Actor):
    """One actor for all agents, or one for each. An actor sees its agents as so many envs.

    The infos of actor i are under `str(i)`, with the shape (steps, its agents, ...). The finished
    infos are under each agent's index.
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
        self._envs = envs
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
        # An absent agent's own row may mask every action, so it is shown another.
        is_absent = status == ABSENT
        if stand_ins := [each.stand_in for each in self.actors if isinstance(each, _PaddedActor)]:
            rows = np.where(is_absent[:, :, None], stand_ins, rows[:, :, :-1])
        else:
            shown = np.where(is_absent, status.argmax(1)[:, None], np.arange(self.n_agents))
            rows = rows[np.arange(n)[:, None], shown, :-1]
        before = self.memory() if self.memory_dim and is_absent.any() else None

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
        if before is not None:
            self._take_back_memory(before, envs, is_absent)
        return np.concatenate(actions, 1), infos

    def _take_back_memory(self, before: Array, envs: np.ndarray, is_absent: np.ndarray) -> None:
        """Let the agents that wait for their turns, (envs, agents), forget this step."""
        sizes = np.repeat([actor.memory_dim for actor in self.actors], self.size)
        waits = np.zeros(before.shape, bool)
        waits[envs - self._envs[0]] = is_absent.repeat(sizes, 1)
        self.start(self._envs, np.where(waits, before, self.memory()))

    def _by_step(self, column: np.ndarray) -> np.ndarray:
        return column.reshape(-1, self.size, *column.shape[1:])

    def finish(self, infos: Infos) -> Infos:
        finished: dict[Any, Infos] = {}
        for index, actor in enumerate(self.actors):
            flat = map_leaves(lambda c: c.reshape(-1, *c.shape[2:]), infos[str(index)])
            columns = actor.finish(flat)
            for place in range(self.size):
                finished[index * self.size + place] = take_rows(columns, np.s_[place :: self.size])
        return finished


def team_actor(policy: Policy, env: EnvRecipe, deterministic: bool) -> Actor:
    """The actor for a team, from one policy that the agents share or from one for each."""
    actors, noisy = [], policy.noisy if isinstance(policy, Lineup) else ()
    members = policies_by_agent(policy, env.agents)
    for member, (agent, spec) in zip(members, env.agent_specs.items(), strict=False):
        if isinstance(member, ActsThroughActor):
            check_fit(f"policy of {agent}", member.env_spec, spec)
        actor = actor_for_policy(member, spec, deterministic and agent not in noisy)
        actors.append(_PaddedActor(actor, spec, env.spec) if env.own_specs else actor)
    return TeamActor(actors, len(env.agents))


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
