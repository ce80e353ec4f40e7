"""Training a policy on an env whose actions have other bounds than it was built for."""

import torch

from rlkit.actors.team import policies_by_agent
from rlkit.checks import InputError
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import EnvSpec, have_same_layout
from rlkit.networks.policies.per_agent import policies_in
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.networks.rebuildable import BuiltInModule
from rlkit.run.seeds import isolated_globals
from rlkit.types import Policy


def adopt_action_bounds(policy: Policy, env: EnvRecipe) -> None:
    """Give the policy the env's bounds.

    A sampler clips actions to the env's bounds, but `get_action` and an ONNX file clip them to the
    policy's. With two sets of bounds, the saved policy would not act as it did in training.
    """
    members = policies_by_agent(policy, env.agents) if env.own_specs else policies_in(policy)
    for member, spec in zip(members, env.own_specs or [env.spec] * len(members), strict=False):
        if not isinstance(member, StochasticPolicy):
            continue
        own = member.env_spec
        is_same = _actions_of(own) == _actions_of(spec)
        if is_same or not have_same_layout(own.action_space, spec.action_space):
            continue  # the sampler refuses another layout
        adopted = _with_actions_of(own, spec)
        if isinstance(member, BuiltInModule) and not _is_rebuilt_alike(member, adopted):
            raise InputError(
                f"the policy scales its actions to the action_space {own.action_space}, but the "
                f"env's is {spec.action_space}; give the env the policy's bounds with "
                "gymnasium.wrappers.RescaleAction, or train on normalize(env) from the start"
            )
        member.env_spec = adopted


def _actions_of(spec: EnvSpec) -> tuple[object, object]:
    return spec.action_space, spec.raw_action_space


def _with_actions_of(spec: EnvSpec, other: EnvSpec) -> EnvSpec:
    plain, theirs = spec.to_plain_data(), other.to_plain_data()
    actions = {key: theirs[key] for key in ("action_space", "raw_actions")}
    return EnvSpec.from_plain_data(plain | actions)


def _is_rebuilt_alike(policy: BuiltInModule, spec: EnvSpec) -> bool:
    """Whether a snapshot, which builds the policy again from `spec`, would give equal buffers."""
    if (plain := policy.to_plain_data()) is None:
        return True  # it is pickled as it is
    with isolated_globals():
        rebuilt = type(policy).from_plain_data(plain | {"env_spec": spec})
    pairs = zip(policy.buffers(), rebuilt.buffers(), strict=True)
    return all(torch.equal(before.to(after), after) for before, after in pairs)
