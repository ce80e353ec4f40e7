"""Videos of a policy."""

from pathlib import Path
from typing import Any

import numpy as np

from rlkit.checks import (
    InputError,
    check_bool,
    check_choice,
    check_float,
    check_int,
    check_optional_int,
    import_extra,
)
from rlkit.export.rendering import play
from rlkit.export.video_formats import ENCODERS
from rlkit.logger.state import Row
from rlkit.run.context import current
from rlkit.run.files import StrPath, check_output, write_output
from rlkit.run.seeds import derive_seed
from rlkit.types import Policy, Unchanging


def record_video(
    policy: Policy,
    env: Any,
    output: StrPath,
    n_episodes: int = 1,
    deterministic: bool = True,
    seed: int | None = None,
    *,
    max_path_length: int | None = None,
    fps: float | None = None,
    opponent: Policy | str | None = None,
) -> dict[str, np.ndarray]:
    """Film episodes into an MP4 or GIF file, with no need for a screen.

    Returns what `evaluate` does, for those episodes. `fps` defaults to the env's own rate.
    `opponent` is that of `evaluate`.
    """
    file = check_output(output, ENCODERS)
    fps = None if fps is None else check_float("fps", fps, 0.1, 1000)
    import_extra("av")
    encoder: Any = None

    def add(frame: np.ndarray, env_fps: float) -> None:
        nonlocal encoder
        encoder = encoder or ENCODERS[file.suffix.lower()](fps or env_fps)
        encoder.add(frame)

    episodes = list(
        play(policy, env, n_episodes, deterministic, seed, max_path_length, add, opponent)
    )
    write_output(file, encoder.finish())
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}


class RecordVideo(Unchanging):
    """A callback for `train`. It films the policy after the first, every `interval`-th and the
    last iteration, as `itr_N.mp4` in `directory`: by default `videos` in the run's directory.

    All videos of a run start from the same state, and training goes as it would without them.
    """

    def __init__(
        self,
        interval: int = 10,
        directory: StrPath | None = None,
        *,
        format: str = "mp4",
        n_episodes: int = 1,
        deterministic: bool = True,
        max_path_length: int | None = None,
    ) -> None:
        self._interval, self._directory = check_int("interval", interval), directory
        self._format = check_choice("format", format, [suffix[1:] for suffix in ENCODERS])
        self._n_episodes = check_int("n_episodes", n_episodes)
        self._deterministic = check_bool("deterministic", deterministic)
        self._limit = check_optional_int("max_path_length", max_path_length)
        import_extra("av")

    def __call__(self, algo: Any, itr: int, row: Row) -> None:
        if current().learners.rank:
            return
        is_last = itr + 1 == algo.n_itr or algo._is_finished()  # noqa: SLF001
        if itr % self._interval and not is_last:
            return
        if self._directory is not None:
            directory = Path(self._directory)
        elif run := current().directory:
            directory = run.path / "videos"
        else:
            raise InputError("outside run_experiment, RecordVideo needs a directory")
        record_video(
            algo.policy,
            algo.eval_env,
            directory / f"itr_{itr}.{self._format}",
            self._n_episodes,
            self._deterministic,
            derive_seed(algo.seed, "video"),
            max_path_length=self._limit or algo.max_path_length,
            opponent=algo.eval_opponent,
        )
