"""Opening snapshots."""

from pathlib import Path
from typing import Any

from rlkit._checks import InputError
from rlkit.run.context import current
from rlkit.run.files import StrPath
from rlkit.run.plain import Decoder, Sealed
from rlkit.run.snapshot import NEWEST, read_snapshot


def _file(path: StrPath) -> Path:
    path = Path(path).expanduser()
    if path.is_dir() and not (path / NEWEST).exists():
        others = sorted(file.name for file in path.glob("*.pt"))
        hint = f"; name one of its files, such as {others[0]}" if others else ""
        raise FileNotFoundError(f"{path} has no snapshot {NEWEST}{hint}")
    if not path.exists():
        raise FileNotFoundError(f"there is no run or snapshot at {path}")
    return path / NEWEST if path.is_dir() else path


def load_snapshot(path: StrPath, trusted: bool = False) -> dict[str, Any]:
    """What a snapshot file, or a run directory's newest, holds for the user; and its `itr`.

    No stored code runs. Objects of a user's own classes are pickles, which can run code, so they
    come back as placeholders unless `trusted`.
    """
    file = _file(path)
    content = read_snapshot(file)
    run = current().directory
    if run and file.resolve() == run.path / NEWEST and "state" not in content["resume"]:
        run.skip_to_snapshot()  # a user's own loop is resuming
    return {"itr": content["itr"]} | Decoder(trusted).decode(content["params"])


def load_policy(path: StrPath, trusted: bool = False) -> Any:
    """The policy in a snapshot file or a run directory's newest, on the CPU.

    A policy of a user's own class needs `trusted`: see `load_snapshot`.
    """
    file = _file(path)
    params = read_snapshot(file)["params"]
    if "policy" not in params:
        raise InputError(f"{file} holds no policy, only {', '.join(map(str, params)) or 'its itr'}")
    policy = Decoder(trusted).decode(params["policy"])
    if isinstance(policy, Sealed):
        raise InputError(f"{file}: {policy.message}")
    return policy
