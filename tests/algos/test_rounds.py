"""DQN and TD3 replay a round's updates at once, which must come to the same as one at a time."""

from unittest.mock import patch

import pytest

from rlkit import DQN, TD3, run_experiment, traceable
from rlkit.tracing.record import Record
from tests.helpers import assert_same, rows_of, small_continuous, small_dqn

# A round of 10 updates ends between two renewals of the target, and two updates of the policy.
SIZES = {"n_itr": 2, "batches_per_itr": 4, "batch_size": 10, "n_envs": 2, "updates_per_step": 1}
SIZES |= {"warmup_steps": 10}
REPLAY = Record.replay_on_rows
ALGORITHMS = {
    DQN: lambda kind: small_dqn(algo=kind, target_interval=7, **SIZES),
    TD3: lambda kind: small_continuous(kind, policy_delay=3, tau=0.2, **SIZES),
}


def one_at_a_time(kind):
    class OneAtATime(kind):
        calls = 0

        def optimize_policy(self, itr, samples_data):
            OneAtATime.calls += 1
            super().optimize_policy(itr, samples_data)

    return OneAtATime


def assert_same_either_way(base, kind, compiler):
    runs = []

    def experiment(_):
        algo = ALGORITHMS[base](kinds[len(runs)])
        runs.append((algo, rows_of(algo)))

    kinds = kind, one_at_a_time(kind)
    for _ in kinds:
        run_experiment(experiment, seed=1, compiler=compiler)
    (algo, rows), (other, other_rows) = runs
    assert kinds[1].calls == algo.total_updates == 70
    for name in ("policy", "target") if base is DQN else ("policy", "critics", "target_critics"):
        assert_same(getattr(algo, name).state_dict(), getattr(other, name).state_dict())
    for column in ("AverageQ", "Loss") if base is DQN else ("AverageQ", "QLoss", "PolicyLoss"):
        wanted = [row[column] for row in other_rows]
        assert [row[column] for row in rows] == pytest.approx(wanted, rel=1e-9)


@pytest.mark.parametrize("compiler", ["numpy", "numba"])
@pytest.mark.parametrize("kind", ALGORITHMS)
def test_a_round_gives_the_weights_and_columns_of_single_updates(kind, compiler):
    if compiler == "numba":
        pytest.importorskip("numba")
    with patch.object(Record, "replay_on_rows", autospec=True, side_effect=REPLAY) as replay:
        assert_same_either_way(kind, kind, compiler)
    assert sum(len(call.args[2]) for call in replay.call_args_list) > 70 / 2


@pytest.mark.parametrize("base", ALGORITHMS)
def test_targets_that_read_the_count_of_updates_see_it_grow(base):
    class Counting(base):
        @traceable
        def targets(self, samples_data):
            return super().targets(samples_data) + self.total_updates

    assert_same_either_way(base, Counting, "numpy")
