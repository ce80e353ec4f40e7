import numpy as np
import pytest

from rlkit import (
    MLPPolicy,
    logger,
)
from tests.helpers import (
    Recorder,
    small_dqn,
)
from tests.toy_envs import Count
from tests.training.helpers import counting, cut, resumed_exactly

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("whole_paths", [False, True])
def test_a_callbacks_max_path_length_takes_effect_and_survives_a_resume(whole_paths):
    def shorten(algo, itr, row):
        if itr == 1:
            algo.max_path_length = 2

    arguments = {"whole_paths": whole_paths, "eval_interval": 1, "eval_episodes": 1}
    columns = resumed_exactly(cut(lambda: Count(end=None), **arguments), shorten)
    assert columns["EvalAverageReturn"].tolist() == [15, 15, 2, 2, 2]
    assert columns["AverageReturn"][3:].tolist() == [2, 2]


def test_a_callbacks_discount_and_n_step_reach_the_replay_buffer_and_survive_a_resume():
    def change(algo, itr, row):
        logger.record_tabular("Seen", algo.replay.discount + algo.replay.n_step)
        if itr == 1:
            algo.discount, algo.n_step = 0.5, 3

    assert resumed_exactly(small_dqn, change)["Seen"].tolist() == [1.99, 1.99, 3.5, 3.5, 3.5]


@pytest.mark.parametrize("name", ["n_envs", "replay_capacity", "priority_exponent"])
def test_an_argument_that_cannot_change_in_mid_run_is_refused(name):
    algo = small_dqn(n_itr=1)
    with pytest.raises(ValueError, match=f"{name} cannot change"):
        algo.train([lambda algo, itr, row: setattr(algo, name, 1)])


def test_the_sampler_follows_a_policy_that_replaces_the_first():
    class Replacing(Recorder):
        def optimize_policy(self, itr, samples_data):
            super().optimize_policy(itr, samples_data)
            self.policy = MLPPolicy(self.env, init_std=np.e)

    (algo := counting(Replacing, n_itr=2)).train()
    assert [seen["agent_infos"]["log_std"][0].item() for seen in algo.seen] == [0, 1]
