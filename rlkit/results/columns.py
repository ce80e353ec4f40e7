"""Finding a column under the names that other libraries and spreadsheets give it."""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from rlkit.checks import InputError, printable

AXES = {"steps": "TotalEnvSteps", "iteration": "Iteration", "time": "Time"}
AXIS_LABELS = {"TotalEnvSteps": "Environment steps", "Time": "Time (s)"}
# A column of such a name may also hold the length of an episode.
VAGUE_STEP_NAMES = ("steps", "step", "timesteps")
# What other libraries call our columns. Of those that a log has, the first one counts.
PEER_NAMES = {
    "AverageReturn": (
        "rollout/ep_rew_mean",  # Stable-Baselines3
        "eval/mean_reward",
        "AverageEpRet",  # Spinning Up
        "AverageTestEpRet",
        "eval/Average Returns",  # RAIL's rlkit
        "evaluation/Average Returns",
        "env_runners/episode_return_mean",  # RLlib
        "episode_reward_mean",
        "eprewmean",  # OpenAI Baselines
        "mean 100 episode reward",
        "charts/episodic_return",  # CleanRL
    ),
    "TotalEnvSteps": (
        "time/total_timesteps",  # Stable-Baselines3
        "TotalEnvInteracts",  # Spinning Up
        "expl/num steps total",  # RAIL's rlkit
        "exploration/num steps total",
        "Number of env steps total",
        "num_env_steps_sampled_lifetime",  # RLlib
        "timesteps_total",
        "misc/total_timesteps",  # OpenAI Baselines
        "total_timesteps",
        "TimestepsSoFar",
        "global_step",  # CleanRL
        *VAGUE_STEP_NAMES,
    ),
    "Time": ("time/time_elapsed", "time/total (s)", "time_total_s", "misc/time_elapsed"),
}
# The return, the length and the end time of each episode, as gym's and SB3's Monitor log them.
MONITOR_COLUMNS = ("r", "l", "t")
_RETURN = re.compile(r"(\d*)averagereturn")
_MAX_LISTED = 40


class NothingYet(InputError):
    """What was asked for is not there, but a live run may still write it."""


@lru_cache(maxsize=10_000)
def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold()).removeprefix("evaluation/")


_BARE_PEER_NAMES = {_bare(ours): list(map(_bare, theirs)) for ours, theirs in PEER_NAMES.items()}


def _spellings(name: str) -> list[str]:
    return [_bare(name), *_BARE_PEER_NAMES.get(_bare(name), ())]


def is_same_name(name: str, other: str) -> bool:
    """Whether two names differ at most in case, spaces or garage's `Evaluation/`."""
    return _bare(name) == _bare(other)


def find_column(name: str, names: Iterable[str]) -> str | None:
    """Find a name among `names`: as it is, in another spelling, or as another library has it."""
    names = list(names)
    if name in names:
        return name
    by_spelling = {_bare(other): other for other in reversed(names)}
    return next((by_spelling[bare] for bare in _spellings(name) if bare in by_spelling), None)


def selector(names: Iterable[str | None]) -> Callable[[str], bool]:
    """Make a test of whether a column must be read for these names.

    The axes, the returns and the numbers of episodes are always among them.
    """
    wanted = (*names, *AXES.values(), "AverageReturn", *MONITOR_COLUMNS)
    bare = {spelling for name in wanted if name for spelling in _spellings(name)}
    return lambda name: (
        _bare(name) in bare or name.endswith("NumTrajs") or bool(_RETURN.fullmatch(_bare(name)))
    )


def return_column(names: Sequence[str]) -> str | None:
    """Name the column of returns: AverageReturn, or in MAML that after the last adaptation."""
    if find_column("AverageReturn", names):
        return "AverageReturn"
    steps = [match[1] for name in names if (match := _RETURN.fullmatch(_bare(name)))]
    return max(steps, key=int) + "AverageReturn" if steps else None


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return printable(", ".join(name[:60] for name in names[:_MAX_LISTED]) or "none") + more


def unknown(kind: str, name: str, known: Sequence[str]) -> NothingYet:
    lower = {word.lower(): word for word in known}
    near = [lower[word] for word in difflib.get_close_matches(name.lower(), lower, 3)]
    near = list(dict.fromkeys(near + [word for word in known if name.lower() in word.lower()]))
    hint = f"did you mean {' or '.join(map(repr, near[:4]))}? They" if near else "they"
    return NothingYet(f"no run has the {kind} {name!r}; {hint} have {listing(known)}")
