import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlkit
from rlkit import EnvSpec, MLPPolicy, RandomPolicy, evaluate, load_policy, normalize
from rlkit.experiment.presets import make_variant
from tests.helpers import sample, small
from tests.toy_envs import Echo

SEEN = spaces.Box(0, 1, (2,))
FAR = spaces.Box(100, 200, (1,))
LARGEST = np.finfo(np.float32).max


class Dial(Echo):
    """The reward is the action."""

    def __init__(self):
        super().__init__(SEEN, FAR)

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), True, False, {}


gymnasium.register("Dial-v0", Dial, max_episode_steps=1)


def test_train_explores_a_far_range_and_its_policy_acts_in_the_envs_units():
    run = rlkit.train("ppo", "Dial-v0", n_itr=8, batch_size=512, n_parallel=1, seed=0)
    assert rlkit.load_progress(run)["MaxReturn"][0] == 200
    assert rlkit.load_progress(run)["MinReturn"][0] == 100
    assert evaluate(load_policy(run), "Dial-v0")["returns"].mean() > 180


def test_ranges_near_the_unit_one_are_left_as_they_are():
    assert "normalize_actions" not in make_variant("ppo", "Pendulum-v1", {})["policy_args"]


def test_each_real_column_starts_at_the_middle_of_its_own_range():
    low, high = (
        np.float32([100, -1e30, 50, -1e-3, 2.4e9]),
        np.float32([200, LARGEST, np.inf, 1e-3, 2.6e9]),
    )
    actions = spaces.Dict(
        a=spaces.Discrete(2), b=spaces.Box(low, high), c=spaces.Box(0, 10, (1,), int)
    )
    policy = MLPPolicy(EnvSpec(SEEN, actions), init_std=0.5, normalize_actions=True)
    action, info = policy.get_action(np.zeros(2), deterministic=True)
    assert info["mean"] == pytest.approx([150, 0, 50, 0, 2.5e9, 5])
    assert np.exp(info["log_std"]) == pytest.approx([25, 0.5, 0.5, 5e-4, 5e7, 2.5], 1e-4)
    assert actions.contains(action)


def test_a_recurrent_policy_is_the_same_in_any_units():
    def policy(box):
        torch.manual_seed(0)
        made = rlkit.GaussianGRUPolicy(EnvSpec(SEEN, box), 4, normalize_actions=True)
        made.network.layers[0].weight.data *= 100
        return made

    unit, far = spaces.Box(-1, 1, (1,)), policy(FAR)
    near = sample(lambda: Echo(SEEN, unit), 5, policy(unit), seed=0)[0]
    path = sample(lambda: Echo(SEEN, FAR), 5, far, seed=0)[0]
    np.testing.assert_allclose(path["actions"], 150 + 50 * near["actions"], atol=1e-3)
    np.testing.assert_allclose(
        far.distribution(path).mean.detach(), path["agent_infos"]["mean"], atol=1e-3
    )


@pytest.mark.parametrize(
    "box",
    [
        spaces.Box(-1e30, 1e30, (1,)),
        spaces.Box(0, LARGEST, (1,)),
        spaces.Box(-1e300, 1e300, (1,), np.float64),
        spaces.Box(-(2**31), 2**31 - 1, (1,), np.int32),
    ],
)
def test_a_bound_that_stands_for_infinity_scales_nothing(box):
    env = normalize(lambda: Echo(SEEN, box)).build()
    env.reset()
    assert env.step(np.float32([7]))[4]["action"].tolist() == [7]
    assert (
        abs(
            sample(lambda: Echo(SEEN, box), 5, RandomPolicy(EnvSpec(SEEN, box)))[0]["actions"]
        ).max()
        < 6
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_launcher_whose_policy_cannot_reach_the_range_is_refused():
    with pytest.raises(ValueError, match=r"all clipped to one bound.*normalize\(env\)"):
        small(env=Dial).train()
    small(env=normalize(Dial)).train()
    small(env=Dial, policy=MLPPolicy(Dial, normalize_actions=True)).train()
    shifted = MLPPolicy(Dial, ())
    [*shifted.network.modules()][-1].bias.data += float(Dial().action_space.low.max()) + 1
    small(env=Dial, policy=shifted).train()


def test_a_nested_discrete_action_has_its_spaces_dtype():
    actions = spaces.Dict(a=spaces.Discrete(3, start=1, dtype=np.int32))
    policy = load_policy(rlkit.save_policy(MLPPolicy(EnvSpec(SEEN, actions)), "policy.pt"))
    assert actions.contains(policy.get_action(np.zeros(2))[0])
    sample(lambda: Echo(SEEN, actions), 5)


def test_a_range_that_float32_cannot_resolve_is_refused():
    env = rlkit.make_env(lambda: Echo(SEEN, spaces.Box(1e6, 1e6 + 0.01, (1,), np.float64)))
    with pytest.raises(ValueError, match="too few values"):
        small(env=env, policy=MLPPolicy(env, normalize_actions=True), n_itr=1).train()


def test_a_near_range_is_out_of_reach_of_a_narrow_gaussian():
    def env():
        return Echo(SEEN, spaces.Box(1, 2, (1,)))

    with pytest.raises(ValueError, match="all clipped to one bound"):
        small(env=env, policy=MLPPolicy(env, init_std=0.1), max_path_length=5).train()
