import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import rlkit
from rlkit import GaussianMLPPolicy, load_policy, load_snapshot, make_env, normalize, save_policy
from rlkit.training.loop import TrainingLoop
from tests.experiment.quick import quick, variant_of
from tests.helpers import ROOT, OwnGaussian, assert_same, small, table
from tests.toy_envs import Echo

DQN = {"batches_per_itr": 2, "warmup_steps": 8, "minibatch_size": 8, "replay_capacity": 200}
TEAM = {"env": "mpe/simple_spread-v4", "env_args": {"max_cycles": 4}}
WIDE = 'gymnasium.wrappers:RescaleAction={"min_action": -5.0, "max_action": 5.0}'


def started(*arguments, **settings):
    """The algorithm as it is just before its first iteration."""
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingLoop, "train", lambda algo, callbacks: found.append(algo))
        quick(*arguments, **settings)
    return found[0]


def assert_same_weights(network, other):
    assert_same(dict(network.state_dict()), dict(other.state_dict()))


@pytest.mark.parametrize(
    "shapes",
    [
        {"policy_args": {"hidden_sizes": [5], "hidden_nonlinearity": "relu"}},
        {"policy": "gru", "baseline_args": {"hidden_sizes": [3]}},
    ],
)
def test_another_algorithm_starts_from_the_networks_and_their_statistics(shapes):
    saved = load_snapshot(source := quick("vpg", "Pendulum-v1", **shapes))
    algo = started("ppo", "Pendulum-v1", init_from=source, env_args={"g": 5.0}, seed=2)
    assert algo.policy.obs_stats.count == algo.baseline.return_stats.count == 32
    assert_same_weights(algo.policy, saved["policy"])
    assert_same_weights(algo.baseline, saved["baseline"])
    assert algo.policy.summarize_settings() == saved["policy"].summarize_settings()


def test_a_baseline_of_another_kind_starts_afresh_and_the_log_says_so(capsys):
    saved = load_snapshot(source := quick(baseline="linear"))
    same = started(init_from=source, baseline="linear").baseline
    assert_same(same.coefficients, saved["baseline"].coefficients)
    assert started(init_from=source).baseline.return_stats.count == 0
    assert "afresh, because the saved one is a LinearFeatureBaseline" in capsys.readouterr().out


@pytest.mark.parametrize(("env", "shapes"), [({}, {"dueling": True}), (TEAM, {"per_agent": True})])
def test_dqns_target_starts_from_the_saved_policy_too(env, shapes):
    source = quick("dqn", **DQN, **env, **shapes)
    algo = started("dqn", **DQN, **env, init_from=source, seed=2)
    for network in algo.policy, algo.target:
        assert_same(*([w.data for w in n.parameters()] for n in (network, load_policy(source))))


@pytest.mark.parametrize(
    ("first", "then", "order"), [("sac", "sac", [0, 1]), ("ddpg", "td3", [0, 0])]
)
def test_every_critic_and_target_starts_from_a_saved_critic(first, then, order):
    shapes = {f"{part}_args": {"hidden_sizes": [4]} for part in ("policy", "qf")}
    sizes = DQN | {"eval_interval": None}
    saved = load_snapshot(source := quick(first, "Pendulum-v1", **sizes, **shapes))
    algo = started(then, "Pendulum-v1", **sizes, init_from=source, seed=2)
    assert_same_weights(algo.policy, saved["policy"])
    for name in "critics", "target_critics":
        for critic, index in zip(getattr(algo, name), order, strict=True):
            assert_same_weights(critic, saved[name][index])
    assert not next(algo.critics.parameters()).equal(next(algo.target_critics.parameters()))
    if then == "td3":
        assert_same_weights(algo.target_policy, saved["target_policy"])
        assert not next(algo.policy.parameters()).equal(next(algo.target_policy.parameters()))


def test_sac_goes_on_from_its_learned_temperature_unless_it_is_given_one():
    settings = DQN | {"eval_interval": 1, "eval_episodes": 1, "learning_rate": 0.01}
    source = quick("sac", "Pendulum-v1", **settings, temperature=0.3)
    learned = load_snapshot(source)["temperature"]
    assert 0.1 < learned < 0.29
    for file in source, source / "best.pt":
        assert started("sac", "Pendulum-v1", **DQN, init_from=file).temperature == pytest.approx(
            learned
        )
    algo = started("sac", "Pendulum-v1", **DQN, init_from=source, temperature=2.0)
    assert algo.temperature == pytest.approx(2)


def test_sac_goes_on_from_the_temperature_of_a_run_of_format_2():
    fixture = ROOT / "tests/fixtures/cut-2/command-sac"
    algo = started("sac", "Pendulum-v1", **DQN, init_from=fixture / "run")
    learned = torch.load(fixture / "state.pt")["temperature"]
    assert learned != 1 and algo.temperature == pytest.approx(learned)


def test_a_policy_for_normalized_actions_acts_as_it_did():
    policy = GaussianMLPPolicy(normalize("Pendulum-v1").spec)
    torch.nn.init.constant_(policy.network.layers[-1].bias, 0.4)
    algo = started("vpg", "Pendulum-v1", init_from=save_policy(policy, "policy.pt"))
    old, new = (p.get_action(np.ones(3), deterministic=True)[0] for p in (policy, algo.policy))
    np.testing.assert_allclose(new, 2 * old, rtol=1e-6)  # Pendulum's bounds are -2 and 2


@pytest.mark.filterwarnings("ignore:.*precision lowered")  # by RescaleAction
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "MountainCarContinuous-v0"}, r"observation_space Box.*\(3,\).*env's is Box.*\(2,"),
        ({"wrapper": WIDE}, r"action_space Box\(-2.0, 2.0.*env's is Box\(-5.0, 5.0"),
        ({"policy_args": {"hidden_sizes": [7]}}, r"hidden_sizes is \[32, 32\], and this run's \[7"),
        ({"policy_args": {"hidden_nonlinearity": "relu"}}, "hidden_nonlinearity is tanh"),
        ({"policy": "lstm"}, "this run's a GaussianLSTMPolicy"),
        ({"init_from": "own.pt"}, "not a built-in network"),
        ({"env": "CartPole-v1", "init_from": "q.pt"}, "is a MLPQPolicy, and vpg trains a Categ"),
    ],
)
def test_what_does_not_fit_is_refused_by_name_and_leaves_no_directory(settings, message):
    save_policy(GaussianMLPPolicy("Pendulum-v1"), "policy.pt")
    save_policy(OwnGaussian("Pendulum-v1"), "own.pt")
    save_policy(rlkit.MLPQPolicy("CartPole-v1"), "q.pt")
    with pytest.raises(ValueError, match=f"cannot start from .*{message}"):
        quick(**{"env": "Pendulum-v1", "init_from": "policy.pt"} | settings)
    assert not Path("data").exists()


def test_a_run_is_resumed_and_repeated_whatever_becomes_of_its_source():
    source = quick(log_dir="source")
    whole = quick(init_from="source", n_itr=2)
    parts = quick(init_from="source", log_dir="parts")
    assert variant_of(rlkit.train(config=whole, n_parallel=1))["init_from"] == str(source)
    rlkit.resume_experiment(source, n_itr=2)
    assert table(rlkit.train(config=whole, n_parallel=1)) == table(whole)
    shutil.rmtree(source)
    assert table(quick(init_from="source", log_dir="parts", resume=True, n_itr=2)) == table(whole)
    (parts / "params.pt").unlink()  # as if it had been killed before its first snapshot
    assert table(rlkit.resume_experiment(parts)) == table(whole)


def env_with_bounds(bound):
    box = gymnasium.spaces.Box
    return make_env(lambda: Echo(box(0, 1, (1,)), box(-bound, bound, (1,))))


def test_a_loaded_policy_that_is_trained_within_wider_bounds_is_saved_with_those():
    policy = GaussianMLPPolicy(env_with_bounds(1).spec, ())
    torch.nn.init.zeros_(policy.network.layers[-1].weight)
    torch.nn.init.constant_(policy.network.layers[-1].bias, 3.06)
    loaded = load_policy(save_policy(policy, "policy.pt"))
    with pytest.warns(UserWarning, match="was built for the actions"):
        algo = small(rlkit.VPG, env_with_bounds(5), loaded, n_itr=1, learning_rate=0)
    rlkit.logger.set_snapshot_dir(".")
    algo.train()
    observation = np.zeros((1, 1), np.float32)
    assert load_policy(".").get_action(observation[0], True)[0] == pytest.approx(3.06)
    assert load_policy(".").action_space.high == 5


def test_a_policy_that_scales_its_actions_is_refused_other_bounds():
    policy = GaussianMLPPolicy(env_with_bounds(1).spec, normalize_actions=True)
    with (
        pytest.warns(UserWarning),
        pytest.raises(ValueError, match=r"action_space Box\(-1.0, 1.0.*is Box\(-5.0, 5.0"),
    ):
        small(rlkit.VPG, env_with_bounds(5), policy)


def test_a_policy_that_read_its_images_in_another_way_is_refused():
    seen, acts = gymnasium.spaces.Box(0, 255, (12, 12, 12), np.uint8), gymnasium.spaces.Discrete(2)
    policy = rlkit.CategoricalConvPolicy(rlkit.EnvSpec(seen, acts, read_as="channels_first"))
    save_policy(policy, "policy.pt")
    with pytest.MonkeyPatch.context() as patch:
        spec = gymnasium.envs.registration.EnvSpec("Cube-v0", lambda: Echo(seen, acts))
        patch.setitem(gymnasium.registry, "Cube-v0", spec)
        assert started(env="Cube-v0", init_from="policy.pt").env.spec.read_as == "channels_first"
        with pytest.raises(ValueError, match="it had read_as='channels_first'"):
            started(env="Cube-v0", init_from="policy.pt", read_as="channels_last")


SHORT = {"max_episode_steps": 4, "g": 0.0}
SHIFT = 'gymnasium.wrappers:RescaleObservation={"min_obs": 10.0, "max_obs": 20.0}'
PAID = 'tests.toy_wrappers:Affine={"times": 10}'


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("given", "env_args", "wrapper"),
    [
        ({}, SHORT, [SHIFT]),
        ({"env_args": {"g": 5.0}}, {"max_episode_steps": 4, "g": 5.0}, [SHIFT]),
        ({"env_args": {}, "wrapper": "none"}, {}, []),
        ({"wrapper": PAID}, SHORT, [PAID]),
    ],
)
def test_the_envs_arguments_and_wrappers_are_inherited_unless_given(given, env_args, wrapper):
    source = quick(env="Pendulum-v1", env_args=SHORT, wrapper=SHIFT)
    run = quick(env="Pendulum-v1", init_from=source, **given)
    assert (variant_of(run)["env_args"], variant_of(run)["wrapper"]) == (env_args, wrapper)
    env = load_snapshot(run, trusted=True)["env"].build()
    assert env.unwrapped.g == env_args.get("g", 10)
    assert (env.reset(seed=0)[0].min() >= 10) == (wrapper == [SHIFT])
    assert table(rlkit.train(config=run, n_parallel=1, trusted=True)) == table(run)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "CartPole-v1", "vectorized": True, "env_args": {"n_shards": 2}},
        {"env": "CartPole-v1", "max_path_length": 3},
        {"env": "Taxi-v4", "action_mask": False, "max_path_length": 3},
        {"env": "rlkit/BernoulliBandit-v0", "episodes_per_trial": 3},
        {**TEAM, "reward_metric": "min"},
    ],
)
def test_whatever_else_made_the_env_is_inherited(settings):
    variant = variant_of(quick(env=settings["env"], init_from=quick(**settings)))
    assert {name: variant.get(name) for name in settings} == settings


def test_another_id_gets_the_wrappers_but_not_the_arguments():
    stack = 'gymnasium.wrappers:FrameStackObservation={"stack_size": 2}'
    source = quick(env_args={"max_episode_steps": 4}, wrapper=stack, max_path_length=3)
    variant = variant_of(quick(env="CartPole-v0", init_from=source))
    assert variant["wrapper"] == [stack] and not variant.keys() & {"env_args", "max_path_length"}


def test_a_saved_wrapper_of_the_users_needs_trust_in_a_run_and_in_a_sweep():
    source = quick(wrapper=PAID, max_path_length=4)
    variants = [{"algo": "vpg", "env": "CartPole-v1", "n_itr": 1, "batch_size": 32}]
    for start in (
        lambda **trust: quick(init_from=source, **trust),
        lambda **trust: rlkit.run_sweep(rlkit.train, variants, init_from=source, **trust)[0],
    ):
        with pytest.raises(ValueError, match=r"toy_wrappers.*trusted"):
            start()
        assert rlkit.load_progress(start(trusted=True))["AverageReturn"].tolist() == [40]


def test_an_env_that_a_launcher_made_by_code_must_be_described():
    rlkit.logger.set_snapshot_dir(".")
    small(rlkit.VPG, make_env(lambda: gymnasium.make("Pendulum-v1", g=0.0)), n_itr=1).train()
    with pytest.raises(ValueError, match="made by a launcher's own code"):
        quick(env="Pendulum-v1", init_from="params.pt")
    assert started(env="Pendulum-v1", init_from="params.pt", env_args={"g": 0.0})


def test_a_variant_gains_no_setting_that_the_saved_run_lacked():
    first = quick()
    before, now = variant_of(first), variant_of(quick(init_from=first))
    assert {key for key in now if now[key] != before.get(key)} == {"init_from", "exp_name"}
