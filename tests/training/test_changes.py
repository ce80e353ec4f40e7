import numpy as np
import pytest

from rlkit import (
    MLPPolicy,
    logger,
)
from tests.helpers import (
    Recorder,
    rows_of,
    sample,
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


def test_a_setting_reaches_the_sampler_at_once_and_is_read_from_there():
    algo = counting()
    algo.batch_size, algo.sampler.whole_paths = 7, False
    assert (algo.sampler.batch_size, algo.whole_paths) == (7, False)
    with pytest.raises(ValueError, match="batch_size must be"):
        algo.batch_size = 0
    with pytest.raises(ValueError, match="n_envs cannot change"):
        algo.n_envs = 2


@pytest.mark.parametrize("owner", [lambda algo: algo, lambda algo: algo.sampler])
def test_a_callbacks_batch_size_survives_a_resume(owner):
    def grow(algo, itr, row):
        if itr == 1:
            owner(algo).batch_size = 24

    columns = resumed_exactly(cut(Count), grow)
    assert columns["TotalEnvSteps"].tolist() == [12, 24, 48, 72, 96]


def test_a_subclass_may_set_them_before_the_base_class_is_built():
    class Early(Recorder):
        def __init__(self, env, policy, *args, **kwargs):
            self.policy, self.batch_size, self.n_envs = policy, 5, 5
            super().__init__(env, policy, *args, **kwargs | {"batch_size": 2 * self.batch_size})

    algo = counting(Early)
    assert (algo.batch_size, algo.sampler.batch_size, algo.n_envs) == (10, 10, 1)


def test_a_sampler_needs_only_obtain_samples():
    class Fixed:
        def __init__(self, env, policy, **options):
            self.paths = list(sample(env, 3, policy))

        def obtain_samples(self, itr):
            return self.paths

    algo = counting(sampler_cls=Fixed)
    assert algo.batch_size == 3 and rows_of(algo)[0]["AverageReturn"] == 3


def test_a_policy_that_a_callback_puts_in_place_goes_on_acting_after_a_resume():
    def replace(algo, itr, row):
        if itr == 0:
            algo.policy = MLPPolicy(algo.env, (4,), init_std=3.0)

    resumed_exactly(cut(Count), replace)
