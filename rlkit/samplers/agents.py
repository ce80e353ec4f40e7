"""All that depends on whether an env has one agent or several. teams.py has the case of several."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rlkit.actors.base import make_actor
from rlkit.checks import InputError
from rlkit.envs.recipe import EnvRecipe
from rlkit.types import Actor, Episode, Path, Policy


class Stretch(NamedTuple):
    """The part of one episode that lies in a batch."""

    paths: list[Path]
    timesteps: range
    ends_episode: bool


class Agents:
    """For an env with one agent."""

    def __init__(self, env: EnvRecipe) -> None:
        self.env = env

    def actor_for(self, policy: Policy, deterministic: bool, params: Any = None) -> Actor:
        check_agents(policy, ())
        return make_actor(policy, self.env.spec, deterministic, params)

    def split(self, paths: list[Path], joins_observations: bool = False) -> list[Path]:
        """From the step loop's paths to those that users get.

        With `joins_observations`, a team's paths get all its agents' observations as `states`.
        """
        return paths

    def split_for_totals(self, paths: list[Path]) -> list[Path]:
        """The same for paths that are only added up, and never learnt from."""
        return paths

    def count_steps(self, paths: Sequence[Path]) -> int:
        """Env steps, however many agents acted in each."""
        return sum(len(path["rewards"]) for path in paths)

    def stretches(self, paths: Sequence[Path]) -> Iterator[Stretch]:
        for path in paths:
            first, ends = path["timesteps"][0], path["terminals"][-1] or path["truncated"]
            yield Stretch([path], range(first, first + len(path["rewards"])), ends)

    def add_rewards(self, episode: Episode, path: Path, discount: float) -> None:
        episode["return"] += float(path["rewards"].sum())
        discounted = path["rewards"] * discount ** path["timesteps"]
        episode["discounted_return"] += float(discounted.sum())

    def finish(self, episode: Episode) -> None:
        """Complete the totals of an episode that has ended."""


def check_agents(policy: Policy, agents: Sequence[Any]) -> list[Policy]:
    """A policy for each of the agents, in their order, or one that all of them share."""
    by_agent = getattr(policy, "__rlkit_by_agent__", None)
    if by_agent is None:
        return [policy]
    if set(by_agent) != set(agents):
        raise InputError(
            f"there are policies for the agents {list(by_agent)}, but the env's are {list(agents)}"
        )
    return [by_agent[agent] for agent in agents]
