"""The snapshot files of formats 1 and 2."""

import math
from contextlib import suppress
from typing import Any

from rlkit.run.migrations import FORMAT_VERSION
from rlkit.run.migrations.envs import upgrade_part
from rlkit.run.migrations.pickles import upgrade_pickle
from rlkit.run.plain_data import TAG, Encoder


def upgrade_snapshot(content: dict[str, Any]) -> dict[str, Any]:
    """The content of a snapshot file, still encoded.

    The states of an algorithm and of a sampler are upgraded when they are loaded, because a user's
    own loop may have stored them anywhere.
    """
    if (version := content["format_version"]) == FORMAT_VERSION:
        return content
    resume = content["resume"]
    if version == 1:
        resume.update(run_id=None, last_row=[])
    with suppress(KeyError, TypeError, AttributeError):  # it is not such an algorithm's
        states = resume["state"]["attributes"]["data"]["states"]
        if version == 1:  # it does not say which run it belongs to, but its attributes give clues
            own = states["self"]
            steps = own["total_env_steps"]
            resume["last_row"] = [("Iteration", str(content["itr"])), ("TotalEnvSteps", str(steps))]
            resume["arguments"] = {
                k: v for k, v in own.items() if isinstance(v, int | float | tuple)
            }
        elif "critics" in content["params"]:  # a warm start of SAC reads this entry
            temperature = math.exp(states["self.log_temperature"]["state"].item())
            content["params"].setdefault("temperature", temperature)
    return _upgraded(content, version) | {"format_version": FORMAT_VERSION}


def _upgraded(data: Any, version: int) -> Any:
    if type(data) in (list, tuple):
        return type(data)(_upgraded(item, version) for item in data)
    if not isinstance(data, dict):
        return data
    if data.get(TAG) == "encoded":  # an algorithm's state, whose nodes only crawls.py knows
        return Encoder().encode(data["data"])
    data = type(data)((key, _upgraded(item, version)) for key, item in data.items())
    match data.get(TAG):
        case "part":
            data["data"] = upgrade_part(data["name"], data["data"], version)
            if "frozen" in data["data"]:  # a network
                data["data"].setdefault("adaptation", None)
        case "pickle":
            data.update(data=upgrade_pickle(data["data"], version), buffers=[])
    return data
