"""The usual preprocessing of Atari games."""

from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit

from rlkit.checks import check_optional_int, import_extra
from rlkit.envs.layers import UserEnv

FRAMES_SHAPE = (4, 84, 84)  # of a preprocessed observation
_MAX_STEPS = 27_000  # 30 minutes of play


def is_atari(registration: object) -> bool:
    return str(getattr(registration, "entry_point", "")).startswith("ale_py")


def is_atari_id(env_id: str) -> bool:
    """Whether `ale_py` must be imported to register this id."""
    return env_id.startswith("ALE/") or "NoFrameskip" in env_id


def preprocessed(game: UserEnv, max_steps: int | None) -> TimeLimit:
    """Wrap a game that skips no frames. No reward is clipped, and a lost life ends no episode."""
    import_extra("cv2").setNumThreads(1)
    can_idle = game.unwrapped.get_action_meanings()[0] == "NOOP"  # Backgammon cannot
    frames = FrameStackObservation(AtariPreprocessing(game, noop_max=30 * can_idle), 4)
    limit = check_optional_int("max_episode_steps", None if max_steps == -1 else max_steps)
    return TimeLimit(frames, limit or _MAX_STEPS)
