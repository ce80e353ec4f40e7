import numpy as np
import onnxruntime
import pytest
import torch
from torch.distributions import kl_divergence

import rlkit
from rlkit import (
    ACKTR,
    PPO,
    TRPO,
    AgentPolicies,
    CategoricalGRUPolicy,
    MLPBaseline,
    MLPPolicy,
    MLPQPolicy,
    RandomPolicy,
    evaluate,
    load_snapshot,
    make_env,
    normalize,
    rollout,
    train,
    with_action_mask,
)
from tests.helpers import Recorder, rows_of, sample, small, small_dqn, table
from tests.toy_teams import Muted, Shifts, Signals, Unlike


def one_each(env, kind=MLPPolicy, **arguments):
    """The agents are listed backwards, since that order must not matter."""
    specs = reversed(env.agent_specs.items())
    return AgentPolicies({agent: kind(spec, (16,), **arguments) for agent, spec in specs})


def test_paths_hold_each_agents_own_values_padded_with_zeros():
    env = normalize(with_action_mask(Unlike))
    paths = sample(env, 60, RandomPolicy(env))
    few, picky, dial = (
        {key: np.concatenate([p[key] for p in paths[i::3]]) for key in ("observations", "actions")}
        | {"taken": np.concatenate([p["env_infos"]["taken"] for p in paths[i::3]])}
        for i in range(3)
    )
    assert picky["observations"].shape == (60, 2 + 3 + 4) and picky["actions"].shape == (60, 4)
    assert set(picky["taken"]) == {0, 1, 2} and (picky["actions"].argmax(1) == picky["taken"]).all()
    assert not few["observations"][:, 4:].any() and not few["actions"][:, 2:].any()
    assert dial["taken"] == pytest.approx(1 + 2 * dial["actions"][:, 0], abs=1e-6)


def test_an_unlike_agent_may_leave_early_or_join_late():
    class Env(Shifts):
        def action_space(self, agent):
            return type(super().action_space(agent))(2 + self.possible_agents.index(agent))

    env = with_action_mask(type("Masked", (Env,), {"action_masks": lambda self, agent: None}))
    assert [len(path["rewards"]) for path in rollout(env, one_each(env))] == [2, 4, 3]


def test_the_distribution_at_each_step_is_that_of_the_steps_agent():
    env = make_env(Unlike)
    policies = one_each(env)
    (algo := small(Recorder, env, policies, n_itr=1, batch_size=6, n_envs=2)).train()
    data = algo.seen[0]
    others = {name: weight + 0.1 for name, weight in policies.named_parameters()}
    old, new = policies.distribution(data), policies.distribution(data, others)
    for row, index in enumerate(data["agent_index"].tolist()):
        member = policies[env.agents[index]]
        step = {"observations": data["observations"][[row], : member.observation_space.flat_dim]}
        own = member.distribution(step)
        moved = member.distribution(step, member.get_param_values() + 0.1)
        action = data["actions"][[row], : member.action_space.flat_dim]
        found = data["old_log_prob"], old.entropy(), kl_divergence(old, new)
        expected = own.log_prob(action), own.entropy(), kl_divergence(own, moved)
        torch.testing.assert_close(torch.stack(found)[:, row], torch.cat(expected))


@pytest.mark.parametrize("algo", [PPO, TRPO])
def test_each_of_unlike_agents_learns_its_own_task(algo):
    env = make_env(Unlike)
    policies, sizes = one_each(env, normalize_obs=True), {"n_itr": 12, "batch_size": 120}
    own = {"learning_rate": 1e-2, "n_epochs": 3, "minibatch_size": 180}
    own = own if algo is PPO else {"step_size": 0.05}
    rows = rows_of(small(algo, env, policies, MLPBaseline(env, (8,)), discount=0.0, **sizes, **own))
    few, picky, dial = evaluate(policies, env, 20)["agent_returns"].mean(0)
    assert few == picky == 3 and dial > 2.2
    assert algo is PPO or 0 < max(row["MeanKL"] for row in rows) <= 0.05


def test_dqn_never_values_an_action_that_an_agent_lacks():
    env = make_env(Unlike, agents=("few", "picky"))
    algo = small_dqn(env, one_each(env, MLPQPolicy, normalize_obs=True), n_itr=2)
    algo.train()
    for weight in algo.target.parameters():
        weight.data.fill_(-1 if weight.ndim == 1 else 0)  # so every value is -1
    data = {key: torch.as_tensor(column) for key, column in algo.replay.sample(32).items()}
    torch.testing.assert_close(algo.targets(data), data["rewards"] - data["discounts"])


def test_the_command_gives_unlike_agents_a_policy_each_and_resumes_exactly(tmp_path):
    parts = "ppo", "mpe/simple_speaker_listener-v4"
    options = {"seed": 1, "batch_size": 40, "n_envs": 2, "learning_rate": 0.01, "n_parallel": 1}
    whole = train(*parts, n_itr=3, **options)
    train(*parts, n_itr=1, log_dir=tmp_path / "cut", **options)
    cut = train(*parts, n_itr=3, log_dir=tmp_path / "cut", resume=True, **options)
    assert table(cut) == table(whole)
    snapshot = load_snapshot(whole)
    assert [policy.action_space.n for policy in snapshot["policy"].by_agent.values()] == [3, 5]
    assert evaluate(snapshot["policy"], snapshot["env"], 1)["lengths"] == 25


def test_the_benchmarks_muted_listener_hears_nothing_and_sees_the_rest():
    env = make_env("mpe/simple_speaker_listener-v4")
    muted = make_env(lambda: Muted(env.origin.source()))
    heard, unheard = (rollout(e, RandomPolicy(e), seed=0)[1]["observations"] for e in (env, muted))
    assert (heard[1:, -3:].sum(1) == 1).all() and not unheard[:, -3:].any()
    assert (heard[:, :-3] == unheard[:, :-3]).all()


def test_one_of_unlike_agents_is_exported_in_its_own_units():
    env = rlkit.normalize(Unlike)
    policy = MLPPolicy(env.agent_specs["dial"], ())
    policy.set_param_values(0 * policy.get_param_values())
    session = onnxruntime.InferenceSession(rlkit.export_onnx(policy, "dial.onnx", env))
    assert session.run(None, {"observation": np.float32([[0]])})[0] == 1  # the middle of -1 and 3


def test_what_cannot_be_trained_is_refused():
    unlike, alike = make_env(Unlike), make_env(Signals)
    mixed = AgentPolicies({"a": MLPPolicy(alike), "b": CategoricalGRUPolicy(alike)})
    padded = AgentPolicies({agent: MLPPolicy(unlike.spec) for agent in unlike.agents})
    for build, message in [
        (lambda: small(PPO, unlike), "cannot share a policy.*agent_specs"),
        (lambda: small(PPO, unlike, padded).train(), "the policy of few was built for"),
        (lambda: small(ACKTR, alike, one_each(alike)), "ACKTR cannot train AgentPolicies"),
        (lambda: small(PPO, alike, mixed), "recurrent states of one size"),
    ]:
        with pytest.raises(ValueError, match=message):
            build()
