"""The policy that knows nothing."""

from typing import Any, Self

from rlkit.actors.base import ActsThroughActor
from rlkit.actors.random import RandomActor
from rlkit.checks import InputError
from rlkit.envs.masks import mask_columns
from rlkit.envs.recipe import as_spec
from rlkit.types import Actor


class RandomPolicy(ActsThroughActor):
    """Draws allowed actions uniformly, or from a standard normal where a bound is missing."""

    def __init__(self, env_spec: Any) -> None:
        self.env_spec = as_spec(env_spec)

    def __rlkit_actor__(self, deterministic: bool, params: Any = None) -> Actor:
        if params is not None:
            raise InputError("a RandomPolicy has no params")
        return RandomActor(self.action_space, mask_columns(self.env_spec))

    def __rlkit_to_plain__(self) -> dict[str, Any]:
        return {"env_spec": self.env_spec}

    @classmethod
    def __rlkit_from_plain__(cls, plain: dict[str, Any]) -> Self:
        return cls(plain["env_spec"])
