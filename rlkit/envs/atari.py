"""The usual preprocessing of Atari games."""

from typing import Any

from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit

from rlkit.checks import import_extra

_MAX_STEPS = 27_000  # 30 minutes of play


def is_atari(registration: Any) -> bool:
    return str(getattr(registration, "entry_point", "")).startswith("ale_py")


def preprocessed(game: Any) -> Any:
    """`game` must not skip frames. Rewards are not clipped, and a lost life ends no episode."""
    import_extra("cv2").setNumThreads(1)
    return TimeLimit(FrameStackObservation(AtariPreprocessing(game), 4), _MAX_STEPS)
