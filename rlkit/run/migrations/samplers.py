"""A sampler's state in formats 1 and 2. It is upgraded when it is loaded, because a user's own loop
may have stored it anywhere."""

from typing import Any

from rlkit.run.migrations.pickles import upgrade_pickle
from rlkit.run.sparse import sparse_rows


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
    if "env" in state:  # a vector env's
        lost = [] if state["env"]["attributes"] is not None else ["all"]
        return state | {"now": state["env"] | {"lost": lost}}
    if "memory" not in state:  # a model's
        return state
    saved = {"memory": state["memory"], "generators": state.get("generators", {}), "lost": []}
    if (record := state["record"]) is None:
        return {"task": state["task"], "cut": None, "record": None, "now": saved}
    actions = sparse_rows(record["actions"]) if version == 1 else record["actions"]
    cut = record["observation"], len(actions[1]) - sum(record["lengths"]), record["policy_state"]
    record = record | {"actions": actions, "start": saved, "raw": None}
    return {"task": state["task"], "cut": cut, "record": record, "now": None}
