"""Rounds of blind steps give the paths that the ordinary loop gives on the same env in NumPy."""

from itertools import product

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

import rlkit
from rlkit import VectorizedSampler, make_vec_env
from rlkit.checks import InputError
from tests.fake_gpu import fake_gpus

NEXT_STEP, SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


class Falls(VectorEnv):
    """A row shows (row, episode, step), and falls after a number of steps that depends on both.

    Without `has_clock`, it leaves its time limit to the sampler.
    """

    single_observation_space, single_action_space = spaces.Box(0, 999, (3,)), spaces.Box(-1, 1)
    max_episode_steps = 6

    def __init__(self, num_envs, mode=SAME_STEP, device=None, has_clock=True):
        self.num_envs, self.autoreset_mode = num_envs, mode
        self.device, self.has_clock = device, has_clock
        self.state = np.zeros((num_envs, 3), np.float32)
        self.state[:, 0], self.has_ended = range(num_envs), np.zeros(num_envs, bool)

    def given(self, array):
        return array.copy() if self.device is None else torch.tensor(array, device=self.device)

    def restart(self, rows):
        self.state[rows, 1] += 1
        self.state[rows, 2], self.has_ended[rows] = 0, False

    def reset(self, *, seed=None, options=None):
        if (mask := (options or {}).get("reset_mask")) is None:
            self.state[:, 1] = 0
        self.restart(slice(None) if mask is None else np.array(mask.tolist()))
        return self.given(self.state), {}

    def step(self, actions):
        self.state[:, 2] += 1
        self.restart(self.has_ended.copy())
        row, episode, t = self.state.T
        fell, late = t == 1 + (5 * row + 3 * episode) % 9, self.has_clock & (t == 6)
        rewards, infos = t * 1.0, {"t": self.given(t), "_t": self.given(t > 1)}
        self.has_ended = fell | late
        if self.autoreset_mode is SAME_STEP and self.has_ended.any():
            infos["final_obs"] = self.given(np.where(self.has_ended[:, None], self.state, np.nan))
            self.restart(self.has_ended.copy())
        return *map(self.given, (self.state, rewards, fell, late)), infos


def sampler_of(source=Falls, steps=7, n=5, limit=None, whole_paths=False, **kwargs):
    env = make_vec_env(source, **kwargs)
    policy = rlkit.GaussianGRUPolicy(env, hidden_dim=3).to(kwargs.get("device") or "cpu")
    return VectorizedSampler(env, policy, steps * n, limit, n, whole_paths, seed=1)


@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
@pytest.mark.parametrize(("has_clock", "limit"), [(True, None), (False, None), (True, 4)])
@pytest.mark.parametrize("kind", ["cut", "whole", "episodes"])
def test_the_paths_are_those_of_the_ordinary_loop(mode, has_clock, limit, kind):
    def batches(device):
        rlkit.set_seed(0)
        options = {"mode": mode, "device": device, "has_clock": has_clock}
        with sampler_of(limit=limit, whole_paths=kind == "whole", **options) as sampler:
            counts = {"n_paths": [2, 0, 3, 1, 1]} if kind == "episodes" else {}
            return [list(sampler.obtain_samples(deterministic=True, **counts)) for _ in range(4)]

    torch.testing.assert_close(batches("cpu"), batches(None), atol=1e-5, rtol=0, equal_nan=True)


def test_the_totals_of_long_evaluations_are_those_of_the_ordinary_loop(monkeypatch):
    monkeypatch.setattr("rlkit.samplers.playing.steps_per_piece", lambda env: 4)
    for mode, has_clock in product([NEXT_STEP, SAME_STEP], [True, False]):
        envs = [
            make_vec_env(Falls, mode=mode, device=x, has_clock=has_clock) for x in ("cpu", None)
        ]
        ours, theirs = (rlkit.evaluate(rlkit.RandomPolicy(env), env, 70) for env in envs)
        np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("whole_paths", [False, True])
def test_the_host_waits_no_more_often_for_more_steps_or_rows(whole_paths):
    def waits(steps, n):
        with (
            fake_gpus() as gpus,
            sampler_of(Falls, steps, n, None, whole_paths, device="cuda") as s,
        ):
            s.obtain_samples()
            gpus.reads.clear(), gpus.uploads.clear()
            assert s.obtain_samples().steps["observations"].is_cuda
            return sum(k for line, k in (gpus.reads + gpus.uploads).items() if "tests." not in line)

    assert waits(80, 40) <= waits(8, 10)


def test_an_env_that_stops_keeping_its_time_limit_is_still_cut_there():
    with sampler_of(steps=40, device="cpu") as sampler:
        sampler.obtain_samples()
        sampler.set("has_clock", False)
        paths = [path for _ in range(2) for path in sampler.obtain_samples()]
    assert max(path["timesteps"][-1] for path in paths) == 5
    assert all((path["observations"][:, 2] == path["timesteps"]).all() for path in paths)
    assert all(path["last_observation"][2] == 6 for path in paths if path["truncated"])
    assert sum(len(path["rewards"]) for path in paths) >= 2 * 5 * 40


@pytest.mark.parametrize(("what", "place"), [("observation", 0), ("reward", 1)])
def test_a_nan_is_named_with_its_row_and_step_though_it_is_found_later(what, place):
    class Breaks(Falls):
        def step(self, actions):
            result = super().step(actions)
            if self.state[2, 2] == 3:
                result[place][2] = torch.nan
            return result

    with pytest.raises(InputError, match=rf"bad {what} from env 2 \(row 2\) at step 2 of its"):
        sampler_of(Breaks, device="cpu").obtain_samples()
