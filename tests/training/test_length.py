from rlkit import (
    RandomPolicy,
    make_env,
)
from tests.helpers import FixedBaseline, Recorder, rows_of
from tests.toy_envs import Count


def test_the_length_is_n_timesteps_or_whichever_comes_first():
    env = make_env(Count)
    parts = env, RandomPolicy(env), FixedBaseline()
    sizes = {"batch_size": 1, "whole_paths": False}
    assert len(rows_of(Recorder(*parts, n_timesteps=501, **sizes))) == 501
    assert len(rows_of(Recorder(*parts, n_timesteps=501, n_itr=2, **sizes))) == 2
