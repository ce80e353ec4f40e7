"""Opening snapshots, and saving a policy as one."""

from pathlib import Path
from typing import Any

import gymnasium

from rlkit.checks import InputError
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import EnvSpec
from rlkit.envs.wrappers.learned import Learned, learned_with, note_learned
from rlkit.networks.policies.per_agent import policies_in
from rlkit.run.context import current
from rlkit.run.files import StrPath, write_output
from rlkit.run.plain_data import Decoder
from rlkit.run.snapshot_files import NEWEST, pack_snapshot, read_snapshot, reporting_damage
from rlkit.run.trust import Sealed
from rlkit.types import Policy


def snapshot_file(path: StrPath) -> Path:
    path = _in_run_of_learner(Path(path).expanduser())
    if path.is_dir() and not (path / NEWEST).exists():
        others = sorted(file.name for file in path.glob("*.pt"))
        hint = f"; name one of its files, such as {others[0]}" if others else ""
        raise FileNotFoundError(f"{path} has no snapshot {NEWEST}{hint}")
    if not path.exists():
        raise FileNotFoundError(f"there is no run or snapshot at {path}")
    return path / NEWEST if path.is_dir() else path


def _in_run_of_learner(path: Path) -> Path:
    """Learner 0 writes the snapshots that another learner looks for in its `get_snapshot_dir()`."""
    run, rank = current().directory, current().learners.rank
    if run is None or not rank:
        return path
    file = (path / NEWEST if path.is_dir() else path).resolve()
    is_missing = file.parent == run.folder_of(rank) and not file.exists()
    return run.path / file.name if is_missing else path


def load_snapshot(path: StrPath, trusted: bool = False) -> dict[str, Any]:
    """What a snapshot file, or a run directory's newest, holds for the user; and its `itr`.

    No stored code runs. Objects of a user's own classes are pickles, which can run code, so they
    come back as placeholders unless `trusted`.
    """
    file = snapshot_file(path)
    content = read_snapshot(file)
    run = current().directory
    if run and file.resolve() == run.path / NEWEST and "state" not in content["resume"]:
        run.skip_to_snapshot()  # a user's own loop is resuming
    with reporting_damage(file):
        entries = {"itr": content["itr"]} | Decoder(trusted).decode(content["params"])
        note_learned(entries.get("policy"), _learned_in(content["params"], trusted))
        return entries


def _learned_in(params: dict[str, Any], trusted: bool) -> Learned:
    """What the env's wrappers had learned. It is read without opening the env."""
    env = params.get("env")
    holder = env["data"] if isinstance(env, dict) and env.get("name") == "EnvRecipe" else params
    learned = Decoder(trusted).decode(holder.get("learned"))
    return learned if isinstance(learned, Learned) else Learned()


def load_policy(path: StrPath, trusted: bool = False) -> Any:
    """The policy in a snapshot file or a run directory's newest, on the CPU.

    A policy of a user's own class needs `trusted`: see `load_snapshot`.
    """
    file = snapshot_file(path)
    params = read_snapshot(file)["params"]
    if "policy" not in params:
        raise InputError(f"{file} holds no policy, only {', '.join(map(str, params)) or 'its itr'}")
    with reporting_damage(file):
        policy = Decoder(trusted).decode(params["policy"])
        note_learned(policy, _learned_in(params, trusted))
    if isinstance(policy, Sealed):
        raise InputError(f"{file}: {policy.message}")
    return policy


def env_spec_of(policy: Policy) -> EnvSpec | None:
    """Find the spec for which a policy was built. One of a user's own class need not have any."""
    spec = getattr(policies_in(policy)[0], "env_spec", None)
    return spec if isinstance(spec, EnvSpec) else None


def raw_actions_of(policy: Policy) -> gymnasium.Space | None:
    """Find the env's own action space, if the policy was built for `normalize(env)`."""
    return None if (spec := env_spec_of(policy)) is None else spec.raw_action_space


def own_time_limit(snapshot: dict[str, Any]) -> int | None:
    """Give the run's `max_path_length`, or None if that was only its env's own limit."""
    limit, env = snapshot.get("max_path_length"), snapshot.get("env")
    return None if isinstance(env, EnvRecipe) and limit == env.spec.max_path_length else limit


def save_policy(policy: Policy, path: StrPath) -> Path:
    """Write a policy to one file, which `load_policy`, `rlkit eval` and `rlkit export` take.

    The file holds no env, so `rlkit eval` needs `--env`. If the policy was built for
    `normalize(env)`, both commands map its actions as that did. Returns the file's path.
    """
    if isinstance(policy, type) or not hasattr(policy, "get_actions"):
        raise InputError(f"save_policy takes a policy and then a path, not {policy!r} first")
    file = Path(path).expanduser()
    if file.is_dir():
        raise InputError(f"{file} is a directory; name a file, such as {file / 'policy.pt'}")
    if file.name == NEWEST and file.exists() and read_snapshot(file)["resume"]:
        raise InputError(f"{file} is the snapshot that its run resumes from; choose another name")

    def refuse(cause: str) -> None:
        raise InputError(f"the policy cannot be saved ({cause})")

    entries = {"policy": policy} | (
        {"learned": learned} if (learned := learned_with(policy)) else {}
    )
    write_output(file, pack_snapshot(0, entries, {}, refuse))
    return file
