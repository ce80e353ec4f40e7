"""Acting for several tasks, each with weights of its own."""

from typing import Any

import numpy as np

from rlkit.types import Actor, Infos


class TaskActor(Actor):
    """An actor for each task. The envs of a task are neighbours."""

    def __init__(self, actors: list[Actor], envs_per_task: int) -> None:
        self.actors = actors
        self.edges = np.arange(len(actors) + 1) * envs_per_task
        self.noise_dim, self.may_diverge = actors[0].noise_dim, actors[0].may_diverge
        self.global_generators = actors[0].global_generators
        self.why_untraced = actors[0].why_untraced

    def draw_noise(self, rng: Any, n: int) -> np.ndarray:
        return self.actors[0].draw_noise(rng, n)

    def finish(self, infos: Infos) -> Infos:
        return self.actors[0].finish(infos)

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        edges = envs.searchsorted(self.edges).tolist()
        actions, infos = zip(
            *(
                actor.act(obs[first:stop], noise[first:stop], envs[first:stop])
                for actor, first, stop in zip(self.actors, edges, edges[1:], strict=False)
                if first < stop
            ),
            strict=True,
        )
        return np.concatenate(actions), {k: np.concatenate([i[k] for i in infos]) for k in infos[0]}
