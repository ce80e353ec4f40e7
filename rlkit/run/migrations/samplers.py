"""A sampler's state in formats 1 and 2. It is upgraded when it is loaded, because a user's own loop
may have stored it anywhere."""

from typing import Any

import numpy as np

from rlkit.run.migrations.pickles import upgrade_pickle
from rlkit.run.sparse import sparse_rows
from rlkit.run.stored_pickles import dump_stored


def upgrade_sampler_state(state: dict[str, Any]) -> dict[str, Any]:
    if (version := state.get("format_version", 1)) > 2:
        return state
    if version == 1:
        messages = [upgrade_pickle(message, 1) for message in state["calls"]]
        state = state | {"calls": {"messages": messages, "sets": {}}, "settings": {}}
    n_envs = state.get("n_envs") or len(state["envs"] or ())
    envs = upgrade_env_states(state["envs"], version)
    return {"n_shards": 0} | state | {"n_envs": n_envs, "envs": envs, "statistics": {}}


def upgrade_env_states(states: list[dict[str, Any]] | None, version: int) -> Any:
    """In place of what a crawl saw they get what was saved instead, which crawls.py reads."""
    return states and [_upgraded(state, version) for state in states]


def _upgraded(state: dict[str, Any], version: int) -> dict[str, Any]:
    if "env" in state:
        return _of_vector_env(state)
    if "memory" not in state:
        return _of_models(state)
    saved = {"memory": state["memory"], "generators": state.get("generators", {}), "lost": []}
    if (record := state["record"]) is None:
        return {"task": state["task"], "episodes": None, "record": None, "now": saved}
    actions = sparse_rows(record["actions"]) if version == 1 else record["actions"]
    cut = record["observation"], len(actions[1]) - sum(record["lengths"]), record["policy_state"]
    record = record | {"actions": actions, "start": saved, "raw": None}
    return {
        "task": state["task"],
        "episodes": _episodes({0: cut}, 1),
        "record": record,
        "now": None,
    }


def _of_vector_env(state: dict[str, Any]) -> dict[str, Any]:
    lost = [] if state["env"]["attributes"] is not None else ["all"]
    state = state | {"now": state["env"] | {"lost": lost}, "episodes": None}
    if "cuts" in state:
        (rows, *columns), (observations, firsts) = state["cuts"], state["rows"]
        cuts = dict(zip(rows, zip(*columns, strict=True), strict=True))
        first_rows = np.array(list(firsts.values()), observations.dtype)
        first_rows = first_rows.reshape(len(firsts), observations.shape[1])
        state["episodes"] = _episodes(cuts, len(observations))
        state["rows"] = observations, np.array(list(firsts), int), first_rows
    return state


def _of_models(state: dict[str, Any]) -> dict[str, Any]:
    """The rows of imagined envs become the attributes that a vector env's state had then."""
    observations, n_steps, members, cuts = state["rows"]
    attributes = {"_obs": observations, "_n_steps": n_steps, "_members": members}
    pickled = {"value": dump_stored([attributes]), "blocks": dump_stored([]), "tensors": None}
    now = {"memory": [], "attributes": pickled, "generators": [{}], "lost": []}
    episodes = _episodes(cuts, len(observations)) if cuts else None
    return {"task": None, "record": None, "tasks": None, "now": now, "episodes": episodes}


def _episodes(cuts: dict[int, Any], n_rows: int) -> dict[str, Any]:
    """The step loop's running episodes, from an observation, a time step and a policy's state for
    each row that had one. A team had a list of states. Streams were drawn anew for each batch."""

    def spread(values: Any, missing: int) -> np.ndarray:
        array = np.full((n_rows, *np.shape(values[0])), missing, np.asarray(values[0]).dtype)
        array[list(cuts)] = values
        return array

    def flat(memory: Any) -> np.ndarray:
        parts = memory if isinstance(memory, list) else [memory]
        return np.concatenate([np.zeros(0, np.float32), *(x for x in parts if x is not None)])

    observations, timesteps, memories = zip(*cuts.values(), strict=True)
    memory = spread(list(map(flat, memories)), 0)
    saved = {"observations": spread(observations, 0), "timesteps": spread(timesteps, -1)}
    return saved | {"memory": memory if memory.size else None, "stream": None}
