"""The sampler works on arrays: it does nothing for each row, and leaves tensors where they are."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

import rlkit
from rlkit import Actor, VectorizedSampler, make_vec_env
from rlkit.samplers.backends.pool import WorkerPool
from tests.fake_gpu import fake_gpus
from tests.helpers import assert_same, count_calls
from tests.toy_envs import Walk


class Counters(VectorEnv):
    """Each row counts its steps and shows its last action. Row i ends after 2 + i % 3 steps."""

    single_observation_space = spaces.Box(-9, 9, (2,))

    def __init__(self, num_envs, mode=AutoresetMode.SAME_STEP, device=None, discrete=False):
        self.num_envs, self.autoreset_mode, self.device = num_envs, mode, device
        self.single_action_space = spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (1,))
        self.lengths, self.t = 2 + np.arange(num_envs) % 3, np.zeros(num_envs, int)

    def given(self, array):
        return array if self.device is None else torch.tensor(array, device=self.device)

    def observe(self, actions=0):
        return self.given(np.stack([self.t, actions * (self.t > 0)], 1).astype(np.float32))

    def reset(self, *, seed=None, options=None):
        mask = (options or {}).get("reset_mask")
        self.t[slice(None) if mask is None else np.array(mask.tolist())] = 0
        self.shown = self.shown if mask is not None else 0
        return self.observe(self.shown), {}

    def step(self, actions):
        assert self.device is None or actions.device == torch.zeros(0, device=self.device).device
        self.shown = np.array(actions.tolist()).ravel()
        self.t = np.where(self.t == self.lengths, 0, self.t + 1)
        rewards, ends = self.given(self.t * 1.0), self.t == self.lengths
        infos = {"t": self.given(self.t.copy()), "end": self.t.copy(), "_end": ends}
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            infos["final_obs"] = self.observe(self.shown)
            self.t[ends] = 0
        return self.observe(self.shown), rewards, self.given(ends), self.given(ends & False), infos


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("whole_paths", [False, True])
def test_the_python_calls_of_a_batch_do_not_grow_with_the_rows(mode, whole_paths):
    def calls(n):
        env = rlkit.normalize(make_vec_env(Counters, mode=mode))
        policy = rlkit.GaussianGRUPolicy(env, hidden_dim=4)
        with VectorizedSampler(env, policy, 12 * n, None, n, whole_paths, seed=1) as sampler:
            sampler.obtain_samples()
            return count_calls(sampler.obtain_samples)

    assert calls(3000) <= 1.05 * calls(6)


POLICIES = {
    "gaussian": lambda env: rlkit.GaussianMLPPolicy(env, (4,), normalize_obs=True),
    "recurrent": lambda env: rlkit.GaussianGRUPolicy(env, hidden_dim=4),
    "categorical": lambda env: rlkit.CategoricalMLPPolicy(env, (4,)),
    "q": lambda env: rlkit.MLPQPolicy(env, (4,)),
    "random": rlkit.RandomPolicy,
}


def two_batches(name, mode, device):
    rlkit.set_seed(0)
    env = make_vec_env(Counters, mode=mode, device=device, discrete=name in ("categorical", "q"))
    env = rlkit.normalize(env)
    policy = POLICIES[name](env)
    policy = policy.to(device) if device and name != "random" else policy
    with VectorizedSampler(env, policy, 25, 3, 5, False, seed=1) as sampler:
        return [sampler.obtain_samples() for _ in range(2)]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", POLICIES)
def test_an_env_of_tensors_gives_the_batch_of_an_env_of_arrays_as_tensors(name, mode, monkeypatch):
    def on_host(actor, obs, rng, n):
        return Actor.draw_noise_like(actor, obs, rng, n)

    for module in "traced", "random", "exploring":
        monkeypatch.setattr(f"rlkit.actors.{module}.noise_on_device", on_host)
    expected = two_batches(name, mode, None)
    with fake_gpus():
        for batch, other in zip(two_batches(name, mode, "cuda"), expected, strict=True):
            arrays = [batch.steps[key] for key in ("observations", "actions", "rewards")]
            arrays += [*batch.steps["env_infos"].values(), *batch.steps["agent_infos"].values()]
            assert all(array.is_cuda for array in (*arrays, batch.lengths, batch.last_observations))
            assert batch.lengths.tolist() == other.lengths.tolist()
            for path, same in zip(batch, other, strict=True):
                torch.testing.assert_close(path, same, atol=1e-5, rtol=0, equal_nan=True)


def test_the_policy_acts_in_torch_on_each_whole_shard():
    class Watched(rlkit.GaussianMLPPolicy):
        @rlkit.traceable
        def forward(self, obs):
            return super().forward(obs)

    env, sizes = make_vec_env(Counters, 2, device="cpu"), []
    policy = Watched(env, (4,))
    policy.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    with VectorizedSampler(env, policy, 30, None, 10, False) as sampler:
        sampler.obtain_samples()
    assert sizes == [5] * 6 + [30]  # the last call finds old_log_prob


def test_tensors_are_the_same_on_workers_and_after_a_restore():
    env = make_vec_env(Counters, 2, device="cpu")
    policy = rlkit.GaussianGRUPolicy(env, hidden_dim=4)
    with (
        VectorizedSampler(env, policy, 20, None, 4, False, seed=1) as here,
        VectorizedSampler(env, policy, 20, None, 4, False, n_parallel=2) as there,
    ):
        here.obtain_samples()
        there.load_state_dict(here.state_dict())
        batch = there.obtain_samples()
        assert torch.is_tensor(batch.steps["actions"])
        assert_same(batch, here.obtain_samples())


def test_a_worker_keeps_its_actor_and_acts_with_each_batchs_weights(monkeypatch):
    policy, sent = rlkit.GaussianMLPPolicy(Walk, (64, 64)), []
    exchange = WorkerPool.exchange
    monkeypatch.setattr(
        WorkerPool, "exchange", lambda pool, m, r=None: sent.append(len(m)) or exchange(pool, m, r)
    )
    with VectorizedSampler(Walk, policy, 4, None, 2, False, n_parallel=2) as sampler:
        for _ in range(3):
            policy.set_param_values(policy.get_param_values() + 0.01)
            for path in sampler.obtain_samples():
                mean = policy.distribution(path).mean.detach()
                np.testing.assert_allclose(path["agent_infos"]["mean"], mean, atol=1e-5)
    assert sent[-1] < 1.3 * policy.get_param_values().nbytes


def test_batches_of_one_step_have_noise_that_does_not_repeat():
    env = rlkit.make_env(Walk, stop_chance=0)
    with VectorizedSampler(env, rlkit.RandomPolicy(env), 1, 7, 1, False, seed=1) as sampler:
        actions = [sampler.obtain_samples().steps["actions"].tobytes() for _ in range(30)]
        sampler.close()
        actions += [sampler.obtain_samples().steps["actions"].tobytes() for _ in range(30)]
    assert len(set(actions)) == 60


def test_a_first_batch_from_one_env_does_not_hide_that_the_envs_share_an_array():
    class Sharing(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)
        shared = np.zeros(1, np.float32)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.mark = self.np_random.random()
            return self.step(0)[0], {}

        def step(self, action):
            self.shared[0] = self.mark
            return self.shared, 0.0, False, False, {}

    env = rlkit.make_env(Sharing)
    sampler = rlkit.VectorizedSampler(env, rlkit.RandomPolicy(env), 12, 4, n_envs=3)
    sampler.obtain_samples(n_paths=1)
    assert [np.ptp(path["observations"]) for path in sampler.obtain_samples()] == [0, 0, 0]


def test_the_learners_normal_draws_do_not_depend_on_where_the_envs_are():
    def draws(n_parallel):
        rlkit.set_seed(0)
        env, drawn = rlkit.make_env("Pendulum-v1"), []
        sizes = {"n_envs": 2, "whole_paths": False, "n_parallel": n_parallel}
        with rlkit.VectorizedSampler(env, rlkit.RandomPolicy(env), 2, **sizes) as sampler:
            for _ in range(6):
                sampler.obtain_samples()
                drawn.append(np.random.randn())
        return drawn

    assert draws(1) == draws(2)
