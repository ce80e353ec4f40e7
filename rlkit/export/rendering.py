"""Playing episodes on an env that draws them."""

import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from rlkit.arrays import as_array
from rlkit.checks import InputError, check_int, missing_extra
from rlkit.envs.adapters.simulator import Simulator, simulator_in
from rlkit.envs.copies.spares import probe
from rlkit.envs.layers import UserEnv, env_method, layers
from rlkit.envs.makers import env_for
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.tasks.multitask import TaskSet
from rlkit.envs.wrappers.atari import is_atari
from rlkit.run.context import resolve_seed
from rlkit.run.platforms import has_display
from rlkit.run.seeds import derive_seed, isolated_globals
from rlkit.samplers.evaluation import evaluate
from rlkit.types import Policy

Sink = Callable[[np.ndarray, float], None]  # takes a frame, and the env's frames a second


class _Camera(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, sink: Sink) -> None:
        super().__init__(env)
        self._sink = sink
        self._fps = env.metadata.get("render_fps") or 30
        if any(isinstance(layer, gymnasium.wrappers.AtariPreprocessing) for layer in layers(env)):
            self._fps = 15  # a step is 4 of the console's 60 frames a second
        self._is_new = False

    def reset(self, **keywords: Any) -> Any:
        self._is_new = True  # an episode that is never stepped is not shown
        return self.env.reset(**keywords)

    def step(self, action: Any) -> Any:
        if self._is_new:
            self._is_new = False
            self._shoot()
        result = self.env.step(action)
        self._shoot()
        return result

    def _shoot(self) -> None:
        self._sink(_frame_of(self.env), self._fps)


class _SimulatorCamera(Simulator):
    """Films the first row, until an episode of it ends or has `limit` steps."""

    def __init__(self, env: UserEnv, sink: Sink, limit: int | None) -> None:
        super().__init__(env)
        self._sink, self._limit = sink, limit or math.inf

    def reset(self, **keywords: Any) -> Any:
        result = super().reset(**keywords)
        self._waits = self.clocks(None)[0] > 0  # as the sampler does, for the next episode
        self._frames_left = 0 if self._waits else self._limit
        return result

    def step(self, actions: Any) -> Any:
        if self._frames_left > 0:  # before the step, since the last one shows the next episode
            metadata = env_method(self.env, "metadata") or {}
            self._sink(_frame_of(self.env), metadata.get("render_fps") or 30)
        result = super().step(actions)
        has_ended = result[2][0] or result[3][0]
        self._frames_left -= 1
        if has_ended:
            self._frames_left, self._waits = self._limit if self._waits else 0, False
        return result


def _frame_of(env: UserEnv) -> np.ndarray:
    """What the env renders, (height, width, 3). Of a picture for each row, this is the first."""
    base = layers(env)[-1]
    try:
        frame = as_array(env.render() if hasattr(env, "render") else None)
    except NotImplementedError:
        frame = np.empty(0)
    except gymnasium.error.DependencyNotInstalled:
        raise
    except Exception as error:
        if not hasattr(base, "mujoco_renderer"):
            raise
        raise InputError(
            f"MuJoCo cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')} ({error}); "
            "without a screen it needs EGL, as in Debian's libegl1 and libgl1-mesa-dri"
        ) from error
    frame = np.dstack([frame] * 3) if frame.ndim == 2 else frame[0] if frame.ndim == 4 else frame
    if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
        raise InputError(
            f"{type(base).__name__} cannot be filmed: its render() must return a uint8 array of "
            "shape (height, width, 3), as with render_mode='rgb_array'"
        )
    return frame[..., :3]


@dataclass(eq=False, repr=False)
class _Shown(EnvRecipe):
    """A recipe whose envs draw themselves: for a sink, or without one in a window."""

    _sink: Sink | None = None

    def build_untrained(self) -> gymnasium.Env:
        mode = "rgb_array" if self._sink else "human"
        recipe = EnvRecipe(**{k: v for k, v in vars(self).items() if k in _FIELDS})
        if _takes_mode(self.origin.source):
            origin = replace(self.origin, kwargs=self.origin.kwargs | {"render_mode": mode})
            env = replace(recipe, origin=origin).build()
        else:
            env = recipe.build()
            env.unwrapped.render_mode = mode  # most envs read it only when they draw
        if mode not in (env.metadata.get("render_modes") or [mode]):
            env.close()
            raise InputError(f"{self.origin.name} does not have the render mode {mode!r}")
        return _Camera(env, self._sink) if self._sink else env


_FIELDS = EnvRecipe.__dataclass_fields__


def _takes_mode(source: Any) -> bool:
    if isinstance(source, TaskSet):
        return all(_takes_mode(task.origin.source) for task in source.recipes.values())
    if hasattr(source, "entry_point"):  # a registration
        entry = source.entry_point
        is_name = isinstance(entry, str)
        source = gymnasium.envs.registration.load_env_creator(entry) if is_name else entry
    try:
        parameters = inspect.signature(source).parameters.values()
    except (TypeError, ValueError):
        return False
    return any(
        parameter.name == "render_mode" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in parameters
    )


@contextmanager
def _offscreen() -> Iterator[None]:
    """Have MuJoCo draw through EGL where there is no screen, which its default needs."""
    choose = sys.platform == "linux" and not has_display() and "MUJOCO_GL" not in os.environ
    if choose:
        os.environ["MUJOCO_GL"] = "egl"
    try:
        yield
    finally:
        if choose:
            del os.environ["MUJOCO_GL"]


def _single_form(recipe: EnvRecipe) -> EnvRecipe:
    """Find the single env of a vector env's id, since only that can be shown."""
    if not recipe.origin.n_shards:
        return recipe
    if getattr(recipe.origin.source, "entry_point", None) is not None:
        origin = replace(recipe.origin, n_shards=0, atari=is_atari(recipe.origin.source))
        single = replace(recipe, origin=origin)
        with closing(single.build()) as env:
            if env.observation_space == recipe.observation_space:
                return single
    raise InputError(f"{recipe.origin.name} is a vector env; to show the policy, pass a single env")


@contextmanager
def _shown(recipe: EnvRecipe, sink: Sink | None, limit: int | None) -> Iterator[EnvRecipe]:
    """A recipe for the same env, whose episodes are filmed or shown in a window."""
    if not recipe.is_simulator:
        recipe = _single_form(recipe)
        shown = _Shown(**{name: getattr(recipe, name) for name in _FIELDS}, _sink=sink)
        shown.learned_by_wrappers = recipe.learned_by_wrappers
        yield shown
        return
    if sink is None:
        raise InputError(
            "rlkit shows a simulator only in a video; for a window, use its own viewer"
        )
    origin = recipe.origin
    if not origin.is_vector_instance and _takes_mode(origin.source):
        origin = replace(origin, kwargs=origin.kwargs | {"render_mode": "rgb_array"})
    with _offscreen(), probe(origin) as simulator:
        camera = _SimulatorCamera(simulator_in(simulator).env, sink, limit)  # type: ignore[union-attr]
        yield replace(recipe, origin=replace(origin, source=camera, kwargs={}))


def play(
    policy: Policy,
    env: Any,
    n_episodes: int,
    deterministic: bool,
    seed: int | None,
    max_path_length: int | None,
    sink: Sink | None,
    opponent: Policy | str | None = None,
) -> Iterator[dict[str, np.ndarray]]:
    """Show one episode after another, and give the result of `evaluate` for each.

    Of several tasks, each plays `n_episodes` in turn.
    """
    if (env := env_for(policy, env)).tasks:
        for index, name in enumerate(env.tasks):
            how = n_episodes, deterministic, seed, max_path_length, sink, opponent
            for result in play(policy, env.of_copy(index), *how):
                yield result | {"tasks": np.array([name])}
        return
    n_episodes, seed = check_int("n_episodes", n_episodes), resolve_seed(seed, "video")
    with _shown(env, sink, max_path_length) as shown:
        options: dict[str, Any] = {"max_path_length": max_path_length, "opponent": opponent}
        play_one = partial(evaluate, policy, shown, 1, deterministic, **options)
        for episode in range(n_episodes):
            its_seed = derive_seed(seed, "episode", episode) if episode else seed
            try:
                with _offscreen(), isolated_globals(its_seed):
                    result = play_one(seed=its_seed, first_seat=episode)
            except gymnasium.error.DependencyNotInstalled as error:
                raise missing_extra(error) from None
            yield result
