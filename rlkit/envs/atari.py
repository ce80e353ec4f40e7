"""The usual preprocessing of Atari games."""

from typing import Any

from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit

from rlkit.checks import import_extra

_MOST_STEPS = 27_000  # 30 minutes of play


def is_atari(registration: Any) -> bool:
    return str(getattr(registration, "entry_point", "")).startswith("ale_py")


def preprocessed(game: Any) -> Any:
    """`game` shows every frame. Rewards stay its own, and losing a life ends nothing."""
    import_extra("cv2").setNumThreads(1)
    return TimeLimit(FrameStackObservation(AtariPreprocessing(game), 4), _MOST_STEPS)
