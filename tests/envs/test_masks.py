from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rlkit
from rlkit import EnvSpec, MLPPolicy, evaluate, load_policy, make_env, with_action_mask
from tests.helpers import sample, table
from tests.toy_envs import Echo
from tests.toy_teams import Signals

FORMS = {
    "bool": lambda flags: flags.astype(bool),
    "list": lambda flags: flags.tolist(),
    "by part": lambda flags: (flags[:2], flags[2:]),
    "bfloat16": lambda flags: torch.tensor(flags, dtype=torch.bfloat16),
    "with a gradient": lambda flags: torch.tensor(flags, dtype=float, requires_grad=True),
}


class InInfo(gymnasium.Env):
    """Allows one value in each part of the action, and pays 1 for taking both."""

    observation_space, action_space = spaces.Discrete(2), spaces.MultiDiscrete([2, 3])
    max_path_length = 9

    def __init__(self, form="bool"):
        self.form = form

    def mask(self):
        return FORMS[self.form](spaces.flatten(self.action_space, self.allowed).astype(np.int8))

    def info(self):
        return {"action_mask": self.mask()}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.allowed = self.np_random.integers([2, 3])
        return 0, self.info()

    def step(self, action):
        reward = float((action == self.allowed).all())
        self.allowed = self.np_random.integers([2, 3])
        return 0, reward, bool(self.np_random.random() < 0.3), False, self.info()


class InMethod(InInfo):
    action_masks = InInfo.mask

    def info(self):
        return {}


class InProperty(InMethod):
    allowed = None  # so that it fails before a reset
    action_masks = property(InInfo.mask)


def rewards(env, **arguments):
    paths = sample(env, 60, MLPPolicy(env), n_envs=3, **arguments)
    return np.concatenate([path["rewards"] for path in paths])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [InInfo, InMethod, InProperty])
def test_a_mask_in_an_info_or_a_method_is_heeded(kind, form):
    assert rewards(with_action_mask(partial(kind, form))).all()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [InInfo, InMethod])
def test_so_is_each_rows_in_a_vector_env(kind, mode):
    rows = rlkit.make_vec_env(
        lambda num_envs: SyncVectorEnv([kind] * num_envs, autoreset_mode=mode)
    )
    assert rewards(with_action_mask(rows), max_path_length=3).all()


class Told(Signals):
    """Each agent may only name its signal, and is told so in its info."""

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1 + (agent == "b"),))

    def observe(self, agents):
        super().observe(agents)
        return {agent: np.zeros(1 + (agent == "b")) for agent in agents}

    def infos(self):
        return {a: {"action_mask": np.arange(3) == signal} for a, signal in self.signals.items()}

    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], self.infos()

    def step(self, actions):
        return *super().step(actions)[:4], self.infos()


class Asked(Told):
    def infos(self):
        return {}

    def action_masks(self, agent):
        return np.arange(3) == self.signals[agent]


class Shown(Asked):
    action_masks = property(lambda self: {a: Asked.action_masks(self, a) for a in self.signals})


@pytest.mark.parametrize("kind", [Told, Asked, Shown])
def test_so_is_each_agents_in_a_team(kind):
    assert rewards(with_action_mask(kind)).all()


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_train_heeds_taxis_mask_through_a_resume_and_an_evaluation(algo):
    settings = {"batch_size": 40, "n_parallel": 1, "seed": 0, "max_path_length": 30}
    settings |= {"batches_per_itr": 2, "warmup_steps": 40} if algo == "dqn" else {}
    whole = rlkit.train(algo, "Taxi-v4", n_itr=2, **settings)
    cut = rlkit.resume_experiment(rlkit.train(algo, "Taxi-v4", n_itr=1, **settings), n_itr=2)
    assert table(cut)[1] == table(whole)[1] and len(table(cut)) == 3
    for env in ("Taxi-v4", rlkit.load_snapshot(cut)["env"]):
        result = evaluate(load_policy(cut), env, 3, deterministic=False, max_path_length=30)
        assert (result["returns"] >= -30).all()  # a barred pickup or drop-off costs 10


@pytest.mark.parametrize(
    ("seen", "observation"),
    [
        (spaces.Dict(action_mask=spaces.MultiDiscrete([2] * 3)), {"action_mask": [0, 1, 0]}),
        (spaces.Dict(action_masks=spaces.Box(0, 1, (3,), bool)), {"action_masks": [0, 1, 0]}),
        (
            spaces.Tuple([spaces.Discrete(2), spaces.Dict(action_mask=spaces.MultiBinary(3))]),
            (1, {"action_mask": [0, 1, 0]}),
        ),
    ],
)
def test_a_mask_is_found_anywhere_in_an_observation(seen, observation):
    policy = MLPPolicy(EnvSpec(seen, spaces.Discrete(3)), normalize_obs=True)
    assert policy.get_action(observation)[1]["prob"].tolist() == [0, 1, 0]


def test_a_missing_or_misshapen_mask_is_named():
    with pytest.raises(ValueError, match="has no action mask"):
        with_action_mask("CartPole-v1")
    with pytest.raises(ValueError, match="only discrete actions"):
        with_action_mask(lambda: Echo(spaces.Discrete(2), spaces.Box(0, 1)))
    short = type("Short", (InInfo,), {"mask": lambda self: [1, 1]})
    with pytest.raises(ValueError, match="each of the 5 columns"):
        rewards(with_action_mask(make_env(short)))


def first_mask(actions, mask):
    env = type("Env", (InInfo,), {"action_space": actions, "mask": lambda self: mask})
    return with_action_mask(env).build().reset(seed=0)[0]["action_mask"].tolist()


def test_a_part_of_a_nested_mask_may_be_left_open():
    assert first_mask(spaces.MultiDiscrete([2, 3]), (None, [0, 1, 0])) == [1, 1, 0, 1, 0]
    named = spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2))
    assert first_mask(named, {"b": [0, 1]}) == [1, 1, 0, 1]
    grid = spaces.MultiDiscrete([[1, 2], [2, 1]])
    assert first_mask(grid, (([1], [0, 1]), ([1, 0], [1]))) == [1, 0, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("actions", "mask"),
    [
        (spaces.MultiDiscrete([2, 3]), ([1, 1, 0], [1, 0])),
        (spaces.Dict(move=spaces.Discrete(2)), {"moves": [0, 1]}),
        (spaces.Discrete(2), "01"),
    ],
)
def test_a_mask_whose_parts_are_not_the_actions_is_named_with_its_env(actions, mask):
    env = type("Env", (InInfo,), {"action_space": actions, "mask": lambda self: mask})
    with pytest.raises(ValueError, match="bad action mask from the reset of env 0"):
        rewards(with_action_mask(env))


def test_a_mask_in_an_observation_is_never_applied_to_other_actions_than_it_means():
    flags, choice = spaces.MultiBinary(2), spaces.Discrete(2)
    seen = spaces.Dict(action_mask=spaces.Dict([("a", flags), ("b", flags)]))
    MLPPolicy(EnvSpec(seen, spaces.Dict([("a", choice), ("b", choice)])))
    with pytest.raises(ValueError, match="in the same order"):
        MLPPolicy(EnvSpec(seen, spaces.Dict([("b", choice), ("a", choice)])))
    policy = MLPPolicy(EnvSpec(spaces.Dict(action_mask=spaces.Box(-1e9, 0, (2,))), choice))
    with pytest.raises(ValueError, match="not added to the logits"):
        policy.get_action({"action_mask": [0, -1e9]})


@pytest.mark.parametrize("name", ["0", "observation.0"])
def test_read_as_names_a_member_of_a_tuple_with_and_without_the_mask(name):
    seen = spaces.Tuple([spaces.Box(0, 1, (8, 8))])
    env = make_env(type("Env", (InMethod,), {"observation_space": seen}), read_as={name: "vector"})
    for recipe in (env, with_action_mask(env)):
        assert recipe.spec.observation_entries()[0].kind == "table"


def test_a_mask_method_is_refused_where_same_step_would_lose_a_truncated_episodes_last_mask():
    def limited():
        return gymnasium.wrappers.TimeLimit(InMethod(), 1)

    env = rlkit.make_vec_env(
        lambda n: SyncVectorEnv([limited] * n, autoreset_mode=AutoresetMode.SAME_STEP)
    )
    with pytest.raises(ValueError, match="loses its last mask; put the mask in the info"):
        sample(with_action_mask(env), 4, n_envs=2)
