"""A user's own `EnvBatch`, wherever a vector env is taken."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

import rlkit
from rlkit import (
    EnvBatch,
    EnvSpec,
    MLPPolicy,
    RandomPolicy,
    Step,
    VectorizedSampler,
    evaluate,
    make_env,
    make_vec_env,
    normalize,
    with_action_mask,
)
from tests.helpers import (
    count_calls,
    rows_of,
    small,
    small_continuous,
    small_dqn,
    small_maml,
    table,
)


class Slide(EnvBatch):
    """A point moves by its action less 2, and is paid minus its distance from the goal."""

    def __init__(self, num_envs, pauses=False, tensors=False, limit=6):
        spec = EnvSpec(spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(1, 3, (1,)), limit)
        super().__init__(spec, num_envs)
        self.can_pause, self.tensors, self.bonus = pauses, tensors, 0.0
        self.x, self.t, self.goals = (np.zeros(num_envs) for _ in range(3))

    def out(self, array):
        return torch.as_tensor(array) if self.tensors else array

    def observe(self, rows):
        return self.out(np.stack([self.x[rows], self.t[rows]], 1))

    def reset(self, rows, seed, options):
        self.x[rows], self.t[rows] = self.np_random.uniform(-1, 1, len(rows)), 0
        if options:
            self.x[rows] = [each["x"] for each in options]
        return self.observe(rows)

    def rewards(self, rows):
        return self.bonus - abs(self.x[rows] - self.goals[rows])

    def step(self, rows, actions):
        assert self.can_pause or len(rows) == self.num_envs
        assert actions.dtype == (torch.float32 if self.tensors else np.float32)
        self.x[rows] += np.asarray(actions)[:, 0] - 2
        self.t[rows] += 1
        is_out = abs(self.x[rows]) > 2
        infos = {"x": self.out(self.x[rows]), "out": self.t[rows], "_out": self.out(is_out)}
        results = self.rewards(rows), is_out, np.zeros(len(rows), bool)
        return Step(self.observe(rows), *map(self.out, results), infos)

    def states(self, rows):
        return self.out(10 * self.x[rows, None])

    def sample_tasks(self, n):
        return list(self.np_random.uniform(-1, 1, n))

    def set_tasks(self, tasks):
        self.goals = np.array(tasks)

    def doubled(self, number):
        return 2 * number


KINDS = [{}, {"pauses": True}, {"tensors": True}, {"pauses": True, "tensors": True}]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=str)


def sampler_of(env, batch_size=40, policy=None, **options):
    options = {"n_envs": 4, "seed": 0} | options
    return VectorizedSampler(env, policy or MLPPolicy(env, (4,)), batch_size, **options)


def check_paths(paths, scale=lambda action: action, pay=lambda x: -abs(x)):
    assert paths
    for path in paths:
        x, t = np.vstack([path["observations"], path["last_observation"]]).T
        moves = np.clip(scale(path["actions"][:, 0]), 1, 3) - 2
        assert np.diff(x) == pytest.approx(moves, abs=1e-5)
        assert t[:-1].tolist() == path["timesteps"].tolist()
        assert path["rewards"] == pytest.approx(pay(x[1:]), abs=1e-5)
        assert path["terminals"].tolist() == (abs(x[1:]) > 2).tolist()
        assert path["truncated"] == (t[-1] == 6 and not path["terminals"][-1])
        assert path["env_infos"]["x"] == pytest.approx(x[1:], abs=1e-5)
        has_left = ~np.isnan(path["env_infos"].get("out", np.full(len(moves), np.nan)))
        assert has_left.tolist() == path["terminals"].tolist()


@every_kind
@pytest.mark.parametrize("whole_paths", [True, False])
def test_paths_follow_the_batchs_own_rules(kind, whole_paths):
    env = normalize(make_vec_env(Slide, **kind))
    with sampler_of(env, whole_paths=whole_paths, states=True) as sampler:
        for call in ({}, {}, {"n_paths": 3}, {"n_paths": [0, 2, 0, 1]}, {}):
            paths = sampler.obtain_samples(log=False, **call)
            check_paths(paths, lambda action: 2 + action)
            assert not call or len(paths) == 3
            for path in paths:
                assert path["states"] == pytest.approx(10 * path["observations"][:, :1], abs=1e-4)
                assert path["last_state"] == pytest.approx(10 * path["last_observation"][:1], 1e-4)


@every_kind
def test_tasks_options_calls_and_sets_reach_the_batch(kind):
    with sampler_of(make_vec_env(Slide, 2, **kind)) as sampler:
        sampler.set("bonus", 5.0)
        assert sampler.call("bonus") == [5] * 4
        assert sampler.call("doubled", 4) == [8] * 4
        assert len(sampler.sample_tasks(3)) == 3
        call = {"reset_args": [0.5, -1], "reset_options": {"x": 0.25}, "return_dict": True}
        by_task = sampler.obtain_samples(log=False, **call)
        check_paths(by_task[0], pay=lambda x: 5 - abs(x - 0.5))
        check_paths(by_task[1], pay=lambda x: 5 - abs(x + 1))
        assert {path["observations"][0, 0] for path in by_task[1]} == {0.25}
        with pytest.raises(ValueError, match="no method 'halved'"):
            sampler.call("halved")


@every_kind
def test_reward_metric_reduces_a_vector_for_each_row(kind):
    class TwoAims(Slide):
        def rewards(self, rows):
            return np.stack([self.x[rows], -2 * self.x[rows]], 1)

    paths = sampler_of(make_vec_env(TwoAims, reward_metric="max", **kind)).obtain_samples(log=False)
    check_paths(paths, pay=lambda x: np.maximum(x, -2 * x))
    assert paths[0]["env_infos"]["reward_vector"].shape[1:] == (2,)
    with pytest.raises(ValueError, match="needs a reward_metric"):
        sampler_of(make_vec_env(TwoAims, **kind)).obtain_samples()


@every_kind
@pytest.mark.parametrize(
    "build",
    [
        lambda env: small(rlkit.PPO, env, whole_paths=False, n_itr=2, eval_interval=1),
        lambda env: small(rlkit.TRPO, env, None, rlkit.MLPBaseline(env, inputs="states"), n_itr=1),
        lambda env: small_continuous(rlkit.SAC, env, eval_interval=3),
        lambda env: small_maml(rlkit.MAMLVPG, env, n_itr=1),
    ],
    ids=["PPO", "TRPO", "SAC", "MAML"],
)
def test_algorithms_train_on_a_batch(kind, build):
    row = rows_of(build(normalize(make_vec_env(Slide, **kind))))[-1]
    returns = [value for name, value in row.items() if name.endswith("AverageReturn")]
    assert returns
    assert all(-15 < value < 0 for value in returns)


@pytest.mark.parametrize(
    "source", [Slide, lambda n: Slide(n), lambda n, seed: Slide(n, True), Slide(3)]
)
def test_a_class_a_function_and_an_instance_are_evaluated(source):
    class Still:
        def get_actions(self, observations):
            return np.full((len(observations), 1), 2.0), {}

    first, again = (evaluate(Still(), make_vec_env(source), 2, seed=1) for _ in range(2))
    assert first["lengths"].tolist() == [6, 6]
    assert first["returns"].tolist() == again["returns"].tolist()
    assert first["returns"][0] != first["returns"][1]


def test_an_evaluation_cannot_silently_take_over_an_instance():
    env = make_vec_env(Slide(4))
    sampler = sampler_of(env, 4, whole_paths=False)
    sampler.obtain_samples(log=False)
    evaluate(sampler.policy, env, 1)
    with pytest.raises(ValueError, match="has used this very env"):
        sampler.obtain_samples(log=False)


@pytest.mark.parametrize("kind", KINDS[::3], ids=str)
def test_shards_give_the_same_paths_on_any_number_of_workers(kind):
    env, found = make_vec_env(Slide, 2, **kind), []
    policy = MLPPolicy(env, (4,), normalize_actions=True)
    for n_parallel in (1, 2):
        with sampler_of(env, 20, policy, whole_paths=False, n_parallel=n_parallel) as sampler:
            paths = [path for _ in range(2) for path in sampler.obtain_samples(log=False)]
        found.append([path["rewards"].tolist() for path in paths])
    assert found[0] == found[1]


SETTINGS = {"limit": 6}


def launch(variant):
    source = Slide(3) if variant["is_instance"] else Slide
    arguments = {} if variant["is_instance"] else variant["kind"] | SETTINGS
    env = normalize(make_vec_env(source, **arguments))
    small(rlkit.VPG, env, whole_paths=False, batch_size=12, n_itr=variant["n_itr"]).train()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [*KINDS[::3], None], ids=str)
def test_a_resume_goes_on_in_mid_episode(kind):
    variant = {"kind": kind, "is_instance": kind is None}
    whole, cut = (
        rlkit.run_experiment(launch, variant=variant | {"n_itr": n}, seed=1) for n in (4, 2)
    )
    rlkit.resume_experiment(cut, n_itr=4, trusted=True)
    assert table(cut) == table(whole)


class Shorter(Slide):
    def __init__(self, num_envs):
        super().__init__(num_envs, limit=SETTINGS["limit"])


def launch_shorter(variant):
    small(rlkit.VPG, make_vec_env(Shorter), batch_size=12, n_itr=1, max_path_length=3).train()


def test_the_spec_is_a_part_of_a_runs_identity(monkeypatch):
    run = rlkit.run_experiment(launch_shorter)
    monkeypatch.setitem(SETTINGS, "limit", 5)
    with pytest.raises(ValueError, match=r"Shorter\.max_path_length"):
        rlkit.resume_experiment(run, n_itr=2, trusted=True)


class Doors(EnvBatch):
    """One of three doors is locked, and it pays to open the door with the highest number."""

    def __init__(self, num_envs, tensors=False, name="action_mask", read_as=None):
        seen = spaces.Dict([(name, spaces.MultiBinary(3)), ("light", spaces.Box(0, 1, (1,)))])
        super().__init__(EnvSpec(seen, spaces.Discrete(3), 4, read_as=read_as), num_envs)
        self.locked, self.tensors = np.zeros(num_envs, int), tensors

    def reset(self, rows, seed, options):
        self.locked[rows] = self.np_random.integers(3, size=len(rows))
        observations = 1 - np.eye(4)[self.locked[rows]]
        return torch.as_tensor(observations) if self.tensors else observations

    def step(self, rows, actions):
        doors, no = np.asarray(actions.argmax(1)), np.zeros(len(rows), bool)
        assert (doors != self.locked).all()
        return Step(self.reset(rows, None, None), doors, no, no)


@pytest.mark.parametrize("kind", [{}, {"tensors": True}], ids=str)
def test_a_mask_in_the_observations_is_heeded(kind):
    env = make_vec_env(Doors, **kind)
    assert with_action_mask(env) is env
    assert evaluate(RandomPolicy(env), env, 20, False)["lengths"].tolist() == [4] * 20
    small(rlkit.PPO, env, n_itr=1).train()
    small_dqn(env).train()


def test_the_specs_read_as_is_kept():
    env = make_vec_env(lambda n: Doors(n, name="open", read_as={"open": "mask"}))
    assert evaluate(RandomPolicy(env), env, 20, False)["lengths"].tolist() == [4] * 20


def test_integer_actions_are_rounded():
    class Whole(Slide):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.spec = EnvSpec(self.spec.observation_space, spaces.Box(1, 3, (1,), int), 6)

    check_paths(sampler_of(make_vec_env(Whole)).obtain_samples(log=False), np.round)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (tuple, "must return an rlkit.Step"),
        (lambda s: s._replace(observations=s.observations[:, :1]), r"observations.*shape \(4, 1\)"),
        (
            lambda s: s._replace(observations=s.observations * [[1], [1], [np.nan], [1]]),
            "env 2.*nan",
        ),
        (lambda s: s._replace(rewards=np.array([0, np.inf, 0, 0])), "reward from env 1.*inf"),
        (lambda s: s._replace(rewards=0.0), "one number for each of 4 rows"),
        (lambda s: s._replace(terminated=np.full(4, 0.5)), "terminated flag from env 0"),
        (lambda s: s._replace(truncated=False), "truncated flags.*4 rows"),
        (lambda s: s._replace(infos="none"), "info.*not a dict"),
    ],
)
def test_a_bad_step_is_named(change, message):
    class Faulty(Slide):
        def step(self, rows, actions):
            return change(super().step(rows, actions))

    with pytest.raises(ValueError, match=message):
        sampler_of(make_vec_env(Faulty)).obtain_samples()


class Forgetful(Slide):
    def __init__(self, num_envs):
        pass


class ResetsAll(Slide):
    def reset(self, rows, seed, options):
        return super().reset(np.arange(self.num_envs), seed, options)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: make_env(Slide), "use make_vec_env"),
        (lambda: make_vec_env(Forgetful), r"super\(\).__init__\(spec, num_envs\)"),
        (lambda: make_vec_env(lambda n: EnvBatch(spaces.Discrete(2), n)), "with an EnvSpec"),
        (lambda: make_vec_env(Slide(2), 2), "cannot be split"),
        (lambda: sampler_of(make_vec_env(ResetsAll)).obtain_samples(), "shape .4, 2."),
        (lambda: with_action_mask(make_vec_env(Doors, name="open")), "not apply to an EnvBatch"),
        (lambda: small_maml(env=make_vec_env(Doors)), "Doors has no tasks"),
        (lambda: sampler_of(make_vec_env(Doors), states=True), r"Doors.states\(rows\)"),
    ],
)
def test_a_batch_that_cannot_serve_gets_a_message(use, message):
    with pytest.raises(ValueError, match=message):
        use()


class Busy(VectorEnv):
    """It has every kind of value that should need no Python for each row."""

    def __init__(self, num_envs, mode):
        self.num_envs, self.metadata, self.t = num_envs, {"autoreset_mode": mode}, 0
        self.mode, self.ended = mode, np.zeros(num_envs, bool)
        self.single_observation_space = spaces.Dict(
            a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(3), c=spaces.MultiDiscrete([2, 2])
        )
        self.single_action_space = spaces.MultiDiscrete([2, 3])

    def observe(self, b=0):
        n = self.num_envs
        observations = {"a": np.zeros((n, 2)), "b": np.full(n, b), "c": np.ones((n, 2), int)}
        return observations, {"action_mask": np.ones((n, 5)), "cost": {"fuel": np.ones(n)}}

    def reset(self, *, seed=None, options=None):
        return self.observe()

    def step(self, actions):
        self.t += 1
        ended, (observations, infos) = np.arange(self.num_envs) % 4 == self.t % 4, self.observe()
        if self.mode is AutoresetMode.SAME_STEP:
            infos |= dict(zip(("final_obs", "final_info"), self.observe(1), strict=True))
        return observations, np.ones((self.num_envs, 2)), ended, np.zeros_like(ended), infos


@pytest.mark.parametrize("mode", [*AutoresetMode, None])
def test_the_calls_in_a_batch_do_not_grow_with_the_rows(mode):
    env = normalize(make_vec_env(Slide))
    if mode:
        env = with_action_mask(make_vec_env(Busy, mode=mode, reward_metric="sum"))
    counts = []
    for n_envs in (64, 1024):
        sampler = sampler_of(env, 8 * n_envs, n_envs=n_envs, whole_paths=False)
        sampler.obtain_samples(log=False)
        counts.append(count_calls(partial(sampler.obtain_samples, log=False)))
    assert counts[1] < 1.1 * counts[0]


def test_what_the_constructor_draws_follows_the_seed_and_differs_between_shards():
    class Weighed(Slide):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.mass = self.np_random.random()

    def masses(seed):
        env = make_vec_env(Weighed, n_shards=2)
        with VectorizedSampler(env, RandomPolicy(env), 2, n_envs=2, seed=seed) as sampler:
            return sampler.call("mass")

    assert masses(1) == masses(1) and len({*masses(1), *masses(2)}) == 4


def test_a_mask_in_the_wrong_columns_is_refused():
    class Swapped(EnvBatch):
        def __init__(self, num_envs):
            entries = {"observation": spaces.Box(0, 1, (2,)), "action_mask": spaces.MultiBinary(2)}
            super().__init__(EnvSpec(spaces.Dict(entries), spaces.Discrete(2), 5), num_envs)

        def reset(self, rows, seed, options):
            return np.tile([0.3, 0.7, 1, 0], (len(rows), 1))

    env = make_vec_env(Swapped)
    with pytest.raises(ValueError, match="in the order action_mask, observation"):
        VectorizedSampler(env, RandomPolicy(env), 4, n_envs=2).obtain_samples()


@pytest.mark.parametrize("max_path_length", [None, 3])
def test_inspecting_a_batch_does_not_close_what_all_its_copies_share(max_path_length):
    connection = {"is_open": True}

    class Connected(Slide):
        def reset(self, rows, seed, options):
            assert connection["is_open"]
            return super().reset(rows, seed, options)

        def close(self):
            connection["is_open"] = False

    small(env=make_vec_env(Connected), n_itr=1, max_path_length=max_path_length).train()
    assert not connection["is_open"]
