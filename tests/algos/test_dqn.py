import shutil
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from torch import nn

from rlkit import (
    DQN,
    TRPO,
    ConvQPolicy,
    MLPPolicy,
    MLPQPolicy,
    OffPolicyPolopt,
    QPolicy,
    evaluate,
    load_policy,
    load_progress,
    load_snapshot,
    logger,
    make_env,
    resume_experiment,
    run_experiment,
    train,
)
from tests.helpers import assert_same, rows_of, sample, small, small_dqn
from tests.toy_envs import Catch, Count, Masked, Walk


class Choices(Count):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.action_space = spaces.Discrete(2)


class Table(QPolicy):
    """Q(s, .) = (10 + 2s, s)"""

    def __init__(self, env_spec):
        super().__init__(env_spec)
        self.slopes = nn.Parameter(torch.tensor([2.0, 1.0]))

    def forward(self, obs):
        return torch.tensor([10.0, 0.0]) + obs * self.slopes


def targets_by_observation(algo):
    algo.replay.add_paths(sample(algo.env, 3))
    steps = {key: torch.as_tensor(value) for key, value in algo.replay.sample(50).items()}
    return dict(
        zip(steps["observations"][:, 0].tolist(), algo.targets(steps).tolist(), strict=True)
    )


@pytest.mark.parametrize(
    ("ending", "targets"),
    [({"end": 9, "limit": 3}, {0: 3.75, 1: 5.5, 2: 9}), ({"end": 3}, {0: 1.75, 1: 1.5, 2: 1})],
)
def test_n_step_targets_bootstrap_a_time_limit_and_not_an_ending(ending, targets):
    env = make_env(Choices, **ending)
    assert targets_by_observation(DQN(env, Table(env), n_step=3, discount=0.5)) == targets


@pytest.mark.parametrize(("double", "target"), [(False, 1 + 0.5 * 12), (True, 1 + 0.5 * 1)])
def test_double_q_learning_values_the_policys_choice_by_the_target_network(double, target):
    algo = DQN(Choices, Table(Choices), double=double, discount=0.5)
    algo.policy.slopes.data[1] = 100
    assert targets_by_observation(algo)[0] == target


def test_the_loss_is_weighted_and_errors_become_priorities():
    algo = DQN(Choices, Table(Choices), prioritized=True, priority_exponent=1, discount=0.0)
    (path,) = sample(Choices, 3)
    algo.replay.add_paths([path | {"actions": np.float32([[0, 1]] * 3)}])
    steps = {key: torch.as_tensor(value) for key, value in algo.replay.sample(3).items()}
    algo.optimize_policy(0, steps | {"weights": torch.tensor([1.0, 1.0, 0.5])})
    # Q is 0, 1, 2 and each target is 1. Only the last step has a slope: 0.5 * 1 * 2 / 3.
    assert algo.policy.slopes.grad.tolist() == pytest.approx([0, 1 / 3])
    assert set(algo.replay.sample(100)["observations"][:, 0]) == {0, 2}


def test_dueling_values_are_the_states_plus_centred_advantages_and_numpy_acts_on_them():
    for policy in MLPQPolicy(Catch, dueling=True), ConvQPolicy(Catch, dueling=True):
        paths = sample(Catch, 21, policy, call={"deterministic": True})
        obs, actions = (
            np.concatenate([p[key] for p in paths]) for key in ("observations", "actions")
        )
        assert_same(policy.q_values(obs).argmax(1).numpy(), actions.argmax(1))
        policy.value.layers[-1].weight.data.zero_()
        policy.value.layers[-1].bias.data.fill_(7)
        assert policy.q_values(obs).mean(1).tolist() == pytest.approx([7] * 21)


class Normed(QPolicy):
    def __init__(self, env_spec):
        super().__init__(env_spec, normalize_obs=True)
        self.layers = nn.Sequential(
            nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2)
        )

    def forward(self, obs):
        return self.layers(obs)


def test_the_target_network_lags_copies_buffers_and_has_no_dropout():
    copied = []

    class Watched(DQN):
        def targets(self, steps):
            pairs = zip(
                *(m.layers.state_dict().values() for m in (self.policy, self.target)), strict=True
            )
            copied.append(all(torch.equal(*pair) for pair in pairs))
            assert torch.equal(super().targets(steps), super().targets(steps))
            return super().targets(steps)

    algo = small_dqn(Choices, Normed(Choices), Watched, target_interval=4, double=True)
    algo.train()
    assert copied == [update % 4 == 0 for update in range(15)]
    assert algo.target.layers[1].num_batches_tracked == 12 and algo.target.obs_stats.count > 0


class Tally(OffPolicyPolopt):
    def process_paths(self, itr, paths):
        for path in paths:
            path["rewards"] *= 10
            path["stored_in"] = np.full(len(path["rewards"]), itr)
        return paths

    def optimize_policy(self, itr, samples_data):
        assert set(samples_data["rewards"].tolist()) == {10}
        assert samples_data["stored_in"].max() <= itr
        logger.record_tabular("Update", self.total_updates)


def test_a_subclass_gets_the_set_share_of_updates_after_the_warm_up_on_the_paths_it_changed():
    sizes = {
        "warmup_steps": 30,
        "updates_per_step": 0.125,
        "eval_interval": 3,
        "max_path_length": 9,
    }
    rows = rows_of(small_dqn(Count, MLPPolicy(Count), Tally, **sizes))
    assert [row["TotalEnvSteps"] for row in rows] == [24, 48, 72]
    assert [row["TotalUpdates"] for row in rows] == [0, 2, 5]
    assert [row.get("Update") for row in rows] == [None, 0.5, 3]
    assert {row["AverageReturn"] for row in rows} == {3} == {rows[-1]["EvalAverageReturn"]}


def test_the_warm_up_is_random_and_rewards_are_clipped_only_for_learning():
    algo = small_dqn(n_itr=5, warmup_steps=200, epsilon=0, clip_rewards=True)
    assert rows_of(algo)[-1]["AverageReturn"] > 5
    steps = algo.replay.sample(200)
    assert set(steps["actions"].argmax(1)) == set(range(5)) and set(steps["rewards"]) == {0, 1}


def test_an_envs_frame_stacks_are_stored_frame_by_frame_and_come_back_the_same():
    seen = set()

    class Watched(DQN):
        def log_diagnostics(self, paths):
            for path in paths:
                stacks = [
                    own.tobytes() for own in (*path["observations"], path["last_observation"])
                ]
                seen.update(pairwise(stacks))

    algo = small_dqn(lambda: FrameStackObservation(Catch(), 3), algo=Watched, replay_capacity=60)
    algo.train()
    steps = algo.replay.sample(300)
    pairs = zip(steps["observations"], steps["next_observations"], strict=True)
    assert {(a.tobytes(), b.tobytes()) for a, b in pairs} <= seen
    assert algo.replay.nbytes < 60 * 2 * 64


class ByAutograd(DQN):
    def targets(self, samples_data):
        self.was_asked = True
        return super().targets(samples_data)


@pytest.mark.parametrize("options", [False, True])
def test_closed_form_updates_are_those_of_autograd_and_a_subclass_gets_the_latter(options):
    def trained(algo):
        torch.manual_seed(0)
        policy = MLPQPolicy(Masked, (8, 8), dueling=options, normalize_obs=options).double()
        settings = {"double": options, "prioritized": options, "n_step": 1 + options, "epsilon": 1}
        settings |= {
            "max_grad_norm": 0.3 if options else None,
            "learning_rate": 0.02,
            "huber_delta": 2,
        }
        algo = small_dqn(Masked, policy, algo, target_interval=4, seed=1, **settings)
        columns = [[row["Loss"], row["AverageQ"]] for row in rows_of(algo)]
        return algo, [
            *np.ravel(columns),
            *policy.get_param_values(),
            *algo.target.network.layers[0].bias,
        ]

    with patch.object(torch.Tensor, "backward", side_effect=AssertionError):
        _, fast = trained(DQN)
    plain, expected = trained(ByAutograd)
    assert plain.was_asked and np.array(fast) == pytest.approx(np.array(expected), abs=1e-5)


def test_a_subclasss_own_optimizer_keeps_its_rate_and_its_own_columns_are_averaged():
    class Own(DQN):
        def init_opt(self):
            self.optimizer = torch.optim.SGD(self.policy.parameters(), lr=0.003)

        def log_diagnostics(self, paths):
            logger.record_tabular("TimeToGoal", 7)

    algo = small_dqn(algo=Own)
    assert rows_of(algo)[-1]["TimeToGoal"] == 7 and algo.optimizer.param_groups[0]["lr"] == 0.003


def test_all_options_together_learn_the_best_allowed_action():
    options = {"double": True, "n_step": 2, "prioritized": True, "discount": 0.1, "epsilon": 1.0}
    sizes = {"n_itr": 30, "minibatch_size": 64, "replay_capacity": 1000, "learning_rate": 0.01}
    algo = small_dqn(policy=MLPQPolicy(Masked, (16,), dueling=True), **options, **sizes)
    algo.train()
    for path in sample(Masked, 100, algo.policy, call={"deterministic": True}):
        masks = algo.env.observation_space.unflatten(torch.tensor(path["observations"]))[
            "action_mask"
        ]
        assert path["rewards"].tolist() == (masks * torch.arange(5)).argmax(1).tolist()


def test_the_convolutional_dqn_solves_a_pixel_task():
    policy = ConvQPolicy(Catch, (8,), (3,), (1,), hidden_sizes=(64,))
    sizes = {"n_timesteps": 20_000, "batches_per_itr": 16, "eval_episodes": 40, "n_step": 3}
    DQN(Catch, policy, learning_rate=2e-3, target_interval=50, target_return=1, **sizes).train()
    assert evaluate(policy, Catch, 100)["returns"].mean() > 0.85


def run(log_dir="run", **arguments):
    return run_experiment(lambda v: small_dqn(**arguments).train(), log_dir=log_dir, resume=True)


def test_a_snapshot_writes_only_new_steps_and_old_files_go():
    files = []

    def look(algo, itr, row):
        files.append({file.name: file.stat().st_mtime_ns for file in Path("run/replay").glob("*")})

    run_experiment(lambda v: small_dqn(n_itr=8).train([look]), log_dir="run")
    for before, after in pairwise(files):
        assert len(after.items() - before.items()) == 1 and len(after) <= 4


@pytest.mark.parametrize("save_replay", [False, True])
def test_a_run_resumes_without_its_replay_and_says_so(save_replay):
    run_dir = run(save_replay=save_replay)
    assert (run_dir / "replay").exists() == save_replay
    shutil.rmtree(run_dir / "replay", ignore_errors=True)
    with pytest.warns(UserWarning, match="replay buffer was not kept"):
        resume_experiment(run_dir, n_itr=4, trusted=True)
    assert load_progress(run_dir)["TotalUpdates"][-2:].tolist() == [15, 18]


def test_a_replay_with_a_part_missing_is_refused():
    min((run() / "replay").iterdir()).unlink()
    with pytest.raises(ValueError, match="which is gone; to go on with an empty replay buffer"):
        run(n_itr=4)


def test_atari_is_preprocessed_and_its_snapshot_needs_no_trust():
    sizes = {"n_itr": 1, "batches_per_itr": 3, "n_envs": 1, "warmup_steps": 40, "minibatch_size": 2}
    sizes |= {"policy_args": {"hidden_sizes": [8]}, "eval_interval": None, "replay_capacity": 99}
    run_dir = train("dqn", "ALE/SpaceInvaders-v5", seed=1, n_parallel=1, **sizes)
    assert load_progress(run_dir)["TotalUpdates"].tolist() == [2]
    assert sum(f.stat().st_size for f in run_dir.glob("replay/*")) < 1.1 * 49 * 84 * 84
    env, policy = load_snapshot(run_dir)["env"], load_policy(run_dir)
    assert env.observation_space.shape == (4, 84, 84)
    policy.epsilon = 1
    (path,) = sample(env, 1, policy, max_path_length=200)
    assert path["rewards"].max() >= 5  # the game's own points
    assert set(np.diff(path["env_infos"]["episode_frame_number"])) == {4}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(MLPQPolicy, Walk), "need Discrete actions"),
        (lambda: small_dqn(policy=MLPPolicy(Masked)), "DQN needs a QPolicy"),
        (lambda: small(TRPO, Masked, MLPQPolicy(Masked)), "TRPO cannot train a MLPQPolicy"),
        (partial(small_dqn, epsilon=(2, 0)), "epsilon must be from 0 to 1"),
        (partial(small_dqn, updates_per_step=0), "updates_per_step must be above 0"),
        (partial(train, "dqn", "CartPole-v1", per_agent=True), "needs a multi-agent env"),
    ],
)
def test_a_mistake_is_named_before_training(build, message):
    with pytest.raises(ValueError, match=message):
        build()
