"""The logged episodes do not depend on the order in which a hook leaves the paths."""

import random

import numpy as np
import pytest

from rlkit import DQN, VectorizedSampler, make_env, set_seed
from tests.helpers import Recorder, rows_of, small, small_dqn
from tests.toy_envs import Count, Walk
from tests.toy_teams import Shifts, Signals

COLUMNS = "AverageReturn", "AverageDiscountedReturn", "AveragePathLength", "NumTrajs"


def editing(base, edit):
    class Editing(base):
        def obtain_samples(self, itr):
            return edit(self, list(super().obtain_samples(itr)))

    return Editing


def shuffled(algo, paths):
    return random.Random(algo.total_env_steps).sample(paths, len(paths))


def logged(make, base, edit, columns=(*COLUMNS, "TotalEnvSteps")):
    set_seed(1)
    return [[row[column] for column in columns] for row in rows_of(make(editing(base, edit)))]


def on_policy(env, **arguments):
    return lambda algo: small(algo, env, **{"n_itr": 5, "batch_size": 21} | arguments), Recorder


@pytest.mark.parametrize(
    ("make", "base"),
    [
        on_policy(Walk, whole_paths=False),
        on_policy(Signals),
        on_policy(Shifts, whole_paths=False),
        on_policy(Signals, whole_paths=False, n_envs=1),
        (lambda algo: small_dqn(algo=algo, warmup_steps=1000), DQN),
    ],
    ids=["cut", "team", "cut team", "cut team in one env", "off-policy"],
)
@pytest.mark.parametrize("edit", [shuffled, lambda algo, paths: paths[::-1]])
def test_the_order_of_the_paths_changes_no_logged_return(make, base, edit):
    expected = logged(make, base, lambda algo, paths: paths)
    assert sum(row[3] for row in expected) > 3
    np.testing.assert_allclose(logged(make, base, edit), expected)


def with_the_last_batch(algo, paths):
    earlier, algo.earlier = getattr(algo, "earlier", []), paths
    return paths + earlier


def with_another_samplers(algo, paths):
    with VectorizedSampler(algo.env, algo.policy, 1, n_envs=1, seed=algo.current_itr) as sampler:
        return paths + sampler.obtain_samples(log=False)


@pytest.mark.parametrize("env", [lambda: Count(4), Shifts])
@pytest.mark.parametrize(
    "edit", [with_the_last_batch, with_another_samplers, lambda algo, paths: paths * 2]
)
def test_further_paths_neither_spoil_nor_hide_the_episodes_that_batches_cut(env, edit):
    make, base = on_policy(make_env(env), whole_paths=False, n_envs=1, batch_size=3, n_itr=8)
    plain = np.array(logged(make, base, lambda algo, paths: paths, COLUMNS))
    edited = np.array(logged(make, base, edit, COLUMNS))
    assert plain[:, 3].sum() == 6 and (edited[:, 3] >= plain[:, 3]).all()
    for row in edited[edited[:, 3] > 0]:
        np.testing.assert_allclose(row[:3], plain[1, :3])


def test_the_episodes_of_samples_data_follow_the_order_of_the_paths():
    (algo := small(editing(Recorder, shuffled), n_itr=1)).train()
    returns = [episode["return"] for episode in algo.seen[0]["episodes"]]
    assert returns == pytest.approx([path["rewards"].sum() for path in algo.seen[0]["paths"]])


@pytest.mark.parametrize(("agent", "paid"), [("early", 2), ("steady", 8), ("late", 9)])
def test_the_paths_of_one_agent_give_the_teams_episodes_and_env_steps(agent, paid):
    def only(algo, paths):
        return [path for path in paths if path["agent_id"] == agent]

    make, base = on_policy(Shifts, n_envs=2, batch_size=16, n_itr=2)
    columns = f"AverageReturn/{agent}", "AveragePathLength", "NumTrajs", "TotalEnvSteps"
    assert logged(make, base, only, columns) == [[paid, 4, 4, 16], [paid, 4, 4, 32]]


def test_the_paths_of_one_agent_add_up_over_the_batches_that_cut_its_episodes():
    def only(algo, paths):
        return [path for path in paths if path["agent_id"] == "steady"]

    make, base = on_policy(Shifts, n_envs=1, batch_size=3, n_itr=4, whole_paths=False)
    rows = logged(make, base, only, ("NumTrajs", "TotalEnvSteps", "AverageReturn"))
    assert rows[0][:2] == [0, 3] and rows[1:] == [[1, 6, 8], [1, 9, 8], [1, 12, 8]]


def test_the_pieces_of_a_path_may_come_in_any_order():
    def pieces(algo, paths):
        keys = "observations", "actions", "rewards", "terminals", "timesteps"
        return [
            path
            | {key: path[key][part] for key in keys}
            | {"truncated": ends and path["truncated"]}
            for path in paths
            for part, ends in ((slice(1, None), True), (slice(1), False))
        ]

    make, base = on_policy(make_env(lambda: Count(4)), n_itr=1)
    np.testing.assert_allclose(logged(make, base, pieces), logged(make, base, shuffled))
