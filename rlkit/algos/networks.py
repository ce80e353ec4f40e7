"""What an algorithm needs of its policy and its baseline, checked when it is built."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from rlkit.actors.base import state_dim_of
from rlkit.baselines.base import BatchedBaseline, reads_states
from rlkit.baselines.critic import Critic, is_critic
from rlkit.baselines.neural import NeuralBaseline
from rlkit.baselines.shared import SharedBaseline
from rlkit.checks import InputError
from rlkit.envs.spec import EnvSpec, check_fit, have_same_layout
from rlkit.networks.encoders.custom import has_encoder
from rlkit.networks.layers import check_layers, refuse_mixed_rows, refuse_without_second_derivative
from rlkit.networks.modules import trainable_weights
from rlkit.networks.policies.built_in import BuiltInPolicy
from rlkit.networks.policies.per_agent import AgentPolicies, policies_in
from rlkit.networks.policies.q_policy import QPolicy
from rlkit.networks.policies.recurrent import RecurrentPolicy
from rlkit.networks.policies.stochastic import StochasticPolicy, require_stochastic
from rlkit.networks.rebuildable import BuiltInModule
from rlkit.run.stable_names import is_ours
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.types import Baseline, Policy


def prepare_baseline(
    baseline: Baseline, policy: Policy, spec: EnvSpec, algorithm: type, trains_critic: bool
) -> None:
    """Check that the algorithm can use the baseline, and give its lazy layers their weights.

    `trains_critic` says whether the algorithm can train it in the policy's steps.
    """
    name = algorithm.__name__
    if isinstance(baseline, type) or not all(hasattr(baseline, m) for m in ("fit", "predict")):
        raise InputError(
            f"a baseline is an object with fit(paths) and predict(path), not {baseline!r}; "
            "for none, pass ZeroBaseline(env.spec)"
        )
    if isinstance(made_for := getattr(baseline, "env_spec", None), EnvSpec):
        check_fit("baseline", made_for, spec, actions=False)
    if isinstance(baseline, SharedBaseline):
        if not trains_critic:
            raise InputError(f"{name} cannot train a SharedBaseline; PPO, A2C, A3C and ACKTR can")
        if baseline.policy is not policy:
            raise InputError("the SharedBaseline was made for another policy")
    if getattr(baseline, "trains_with_policy", False) and not isinstance(baseline, Critic):
        raise InputError(
            f"{type(baseline).__name__} has trains_with_policy, but only a subclass of "
            "NeuralBaseline or Critic can be trained in the policy's steps"
        )
    if trains_critic and is_critic(baseline) and _has_unasked_fit(baseline):
        raise InputError(
            f"{name} trains a {type(baseline).__name__} in the policy's steps, and would never "
            "call its own fit; set trains_with_policy on its class, to False if fit should train it"
        )
    if isinstance(baseline, NeuralBaseline):
        baseline.prepare_layers()
        groups = getattr(baseline.optimizer, "param_groups", ())
        fitted = [weight for group in groups for weight in group["params"]]
        if shares_weights(policy, fitted) and not (trains_critic and is_critic(baseline)):
            raise InputError(
                f"the policy and the baseline share an encoder or other weights, and {name} fits "
                "this baseline apart, which would move the policy outside its own update. Give "
                "each its own copy (copy.deepcopy), or freeze the encoder; PPO, A2C, A3C and ACKTR "
                "can share one with a baseline that has trains_with_policy"
            )


def _has_unasked_fit(critic: Critic) -> bool:
    """Whether the user wrote a `fit` for the critic, without saying if it is to be called."""
    own = [critic, *(cls for cls in type(critic).__mro__ if not is_ours(cls))]
    return not (is_ours(type(critic).fit) or any("trains_with_policy" in vars(x) for x in own))


def check_own_networks(*networks: Any) -> None:
    """Check the layers of a user's own networks, as those of an encoder are checked."""
    for network in (member for each in networks for member in policies_in(each)):
        if isinstance(network, BuiltInModule):
            continue
        if isinstance(network, RecurrentPolicy | NeuralBaseline):
            check_layers(network)
        elif isinstance(network, StochasticPolicy):  # its optimizer may take sparse gradients
            refuse_mixed_rows(network)


def request_states(baseline: Baseline, sampler: object) -> None:
    """Have the sampler record the states that the baseline reads. A user's sampler does its own."""
    if reads_states(baseline) and isinstance(sampler, VectorizedSampler):
        given = sampler.record_states()
        wanted = (
            baseline.value_inputs.state_space if isinstance(baseline, BatchedBaseline) else None
        )
        if wanted is not None and not have_same_layout(wanted, given):
            raise InputError(f"the baseline was built for states of {wanted}, not of {given}")


def shares_weights(policy: Policy, weights: Iterable[Tensor]) -> bool:
    """Whether any of these is a trainable weight of the policy."""
    own = trainable_weights(policy).values() if isinstance(policy, nn.Module) else ()
    return not set(own).isdisjoint(weights)


def require_policy_gradient(policy: Policy, algorithm: type) -> None:
    """Refuse a policy whose log-probabilities have no gradient for a built-in loss to follow."""
    name, members = algorithm.__name__, policies_in(policy)
    if isinstance(policy, AgentPolicies) and not getattr(algorithm, "trains_agent_policies", False):
        raise InputError(f"{name} cannot train AgentPolicies; PPO, TRPO and DQN can")
    for member in members:
        if isinstance(member, QPolicy):
            raise InputError(f"{name} cannot train a {type(member).__name__}; DQN can")
        require_stochastic(member, algorithm)
    if len(set(map(state_dim_of, members))) > 1:
        raise InputError(f"{name} needs recurrent states of one size for all agents, or for none")


def require_second_derivative(policy: StochasticPolicy, algorithm: type) -> None:
    """Refuse a user's encoder or recurrent cell that cannot be differentiated twice."""
    for member in policies_in(policy):
        if has_encoder(member) or (state_dim_of(member) and not isinstance(member, BuiltInPolicy)):
            refuse_without_second_derivative(member, algorithm)
