"""The policy that knows nothing."""

from typing import Any, Self

from rlkit.actors.base import ActsThroughActor
from rlkit.actors.random import RandomActor
from rlkit.checks import InputError
from rlkit.data.paths import PathBatch
from rlkit.envs.recipe import as_spec
from rlkit.envs.wrappers.masks import mask_columns
from rlkit.types import Actor, ActorRows, Array, PlainData


class RandomPolicy(ActsThroughActor, PlainData):
    """Draws allowed actions uniformly, or from a standard normal where a bound is missing."""

    def __init__(self, env_spec: Any) -> None:
        self.env_spec = as_spec(env_spec)

    def make_actor(
        self, deterministic: bool = False, params: Any = None, rows: ActorRows = "apart"
    ) -> Actor:
        if params is not None:
            raise InputError("a RandomPolicy has no params")
        return RandomActor(self.action_space, mask_columns(self.env_spec))

    def log_prob_of_steps(self, paths: PathBatch, params: Any = None) -> Array:
        actor = RandomActor(self.action_space, mask_columns(self.env_spec))
        steps = paths.steps
        return actor.log_prob(steps["observations"], steps["actions"])

    def to_plain_data(self) -> dict[str, Any]:
        return {"env_spec": self.env_spec}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        return cls(plain["env_spec"])
