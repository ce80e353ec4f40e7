"""Acting for several tasks, each with weights of its own."""

import numpy as np

from rlkit.actors.base import ActorWrapper
from rlkit.arrays import concatenate
from rlkit.types import Actor, Array, Infos


class TaskActor(ActorWrapper):
    """An actor for each task. The envs of a task are neighbours."""

    def __init__(self, actors: list[Actor], envs_per_task: int) -> None:
        super().__init__(actors[0])
        self.actors, self.edges = actors, np.arange(len(actors) + 1) * envs_per_task

    def start(self, envs: np.ndarray, memory: Array | None) -> None:
        for actor in self.actors:
            actor.start(envs, None)

    def act(self, obs: Array, noise: Array, envs: np.ndarray) -> tuple[Array, Infos]:
        edges = envs.searchsorted(self.edges).tolist()
        actions, infos = zip(
            *(
                actor.act(obs[first:stop], noise[first:stop], envs[first:stop])
                for actor, first, stop in zip(self.actors, edges, edges[1:], strict=False)
                if first < stop
            ),
            strict=True,
        )
        return concatenate(actions), {k: concatenate([each[k] for each in infos]) for k in infos[0]}
