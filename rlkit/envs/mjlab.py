"""The env ids `mjlab:TASK`. mjlab keeps a registry of its own, apart from gymnasium's."""

import importlib
import io
import logging
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, is_dataclass
from typing import Any

from gymnasium import spaces

from rlkit.checks import InputError, check_optional_positive, suggestion
from rlkit.envs.layers import UserEnv
from rlkit.logger.state import state as logger_state

_PREFIX = "mjlab:"


def is_mjlab_id(name: str) -> bool:
    return name.startswith(_PREFIX)


@dataclass(frozen=True)
class MjlabTask:
    """A function of `num_envs` that builds the task with this id."""

    id: str

    def __call__(
        self,
        num_envs: int,
        seed: int,
        device: str | None = None,
        render_mode: str | None = None,
        clip_actions: float | None = None,
        **settings: Any,
    ) -> UserEnv:
        """Build the simulator on `device`, by default that of the algorithm which is training.

        clip_actions: bounds every action, as SAC and TD3 need.
        settings: new values in the task's configuration, under names like "sim.mujoco.timestep".
        """
        try:
            registry = importlib.import_module("mjlab.tasks.registry")
        except ModuleNotFoundError as error:
            raise InputError(f"{self.id} needs the package mjlab: {error}") from None
        if (task := self.id.removeprefix(_PREFIX)) not in (tasks := registry.list_tasks()):
            raise InputError(f"mjlab has no task {task!r}{suggestion(task, tasks)}")
        if warp := sys.modules.get("warp"):  # or it prints a line for each of its kernels
            warp.config.log_level = logging.WARNING
        config = registry.load_env_cfg(task)
        for name, value in settings.items():
            _set(config, name, value)
        config.scene.num_envs, config.seed = num_envs, seed
        build = importlib.import_module("mjlab.envs").ManagerBasedRlEnv
        with redirect_stdout(io.StringIO()):  # it prints a table for each of its managers
            env = build(cfg=config, device=device or _default_device(), render_mode=render_mode)
        if bound := check_optional_positive("clip_actions", clip_actions):
            env.single_action_space = spaces.Box(-bound, bound, env.single_action_space.shape)
        return env


def _default_device() -> str:
    import torch

    default = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(getattr(logger_state().algorithm, "device", default))
    return "cpu" if device.type == "cpu" else f"cuda:{device.index or torch.cuda.current_device()}"


def _set(config: Any, name: str, value: Any) -> None:
    """Set the entry at a dotted name among nested dataclasses and dicts."""
    for key in name.split("."):
        entries = vars(config) if is_dataclass(config) else config
        if not (isinstance(entries, dict) and key in entries):
            known = list(map(str, entries)) if isinstance(entries, dict) else []
            raise InputError(f"the task's configuration has no {name!r}{suggestion(key, known)}")
        config = entries[key]
    entries[key] = tuple(value) if isinstance(value, list) and type(config) is tuple else value
