"""A large or convolutional policy on a GPU acts there for all the envs on the host at once."""

from functools import partial

import numpy as np
import pytest
import torch

from rlkit import (
    PPO,
    ConvPolicy,
    ConvQPolicy,
    GaussianGRUPolicy,
    MLPPolicy,
    MLPQPolicy,
    StochasticPolicy,
    VectorizedSampler,
    make_env,
    resume_experiment,
    run_experiment,
)
from rlkit.actors.on_gpu import GpuActor
from rlkit.checks import InputError
from rlkit.networks.policies import acting
from rlkit.samplers.backends.worker import WorkerError
from tests.fake_gpu import fake_gpus
from tests.faults import Fragile
from tests.helpers import assert_same, sample, small, table
from tests.toy_envs import Catch, Inspector, Masked, Walk
from tests.toy_teams import Shifts
from tests.toy_vectors import vector_of

CONVS = {"conv_filters": (2,), "conv_filter_sizes": (3,), "conv_strides": (2,), "conv_pads": (0,)}


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(acting, "_LARGE_STEP", 1)


@pytest.fixture
def batches_seen(monkeypatch):
    """The observations that the policy is given on the GPU, step by step."""
    seen, act = [], acting.TorchActor.act

    def noting(actor, obs, *others):
        seen.append((obs.device.type, obs.dtype, len(obs)))
        return act(actor, obs, *others)

    monkeypatch.setattr(acting.TorchActor, "act", noting)
    return seen


def conv_policy():
    return ConvPolicy(Catch, **CONVS, hidden_sizes=(4,))


@pytest.mark.parametrize(
    ("env", "n_parallel"), [(Catch, 1), (Catch, 2), (vector_of(Catch), 1)], ids=str
)
def test_a_step_is_one_upload_one_forward_pass_and_one_read(env, n_parallel, batches_seen):
    with fake_gpus() as gpus:
        policy = conv_policy().to("cuda")
        with VectorizedSampler(env, policy, 1, None, 4, False, n_parallel) as sampler:
            counts = []
            for n_steps in (1, 1, 4):
                for counter in (gpus.reads, gpus.uploads, batches_seen):
                    counter.clear()
                sampler.obtain_samples(batch_size=4 * n_steps)
                counts.append(np.array([gpus.reads.total(), gpus.uploads.total()]))
    assert batches_seen == [("cuda", torch.uint8, 4)] * 4
    assert list(counts[2] - counts[1]) == [3, 3]


def test_workers_do_not_import_torch(all_are_large, batches_seen):
    with fake_gpus():
        policy = MLPPolicy(Inspector, (4,)).to("cuda")
        with VectorizedSampler(Inspector, policy, 4, n_envs=2, n_parallel=2) as sampler:
            sampler.obtain_samples()
            assert batches_seen and not any(seen["torch"] for seen in sampler.call("look"))


def exploring(policy):
    policy.epsilon = 0.6
    return policy


CASES = {
    "conv": (Catch, conv_policy),
    "epsilon": (Catch, lambda: exploring(ConvQPolicy(Catch, **CONVS, hidden_sizes=(4,)))),
    "masked": (Masked, lambda: MLPPolicy(Masked, (4,))),
    "recurrent": (Walk, lambda: GaussianGRUPolicy(Walk, 3)),
    "shards": (vector_of(Walk, n_shards=3), lambda: MLPPolicy(Walk, (32,))),
    "team": (Shifts, lambda: MLPPolicy(Shifts, (4,))),
}


def batches(env, policy, **arguments):
    """Cut paths that go on, and whole ones, for which the workers finish at different times."""
    with VectorizedSampler(env, policy, 20, 12, 5, False, seed=3, **arguments) as sampler:
        found = [sampler.obtain_samples(), sampler.obtain_samples()]
        return [*found, sampler.obtain_samples(n_paths=[2, 1, 0, 0, 1], deterministic=True)]


@pytest.mark.parametrize("name", CASES)
def test_paths_are_those_of_numpy_and_the_same_on_workers(name, all_are_large, batches_seen):
    env, policy = CASES[name][0], CASES[name][1]()
    in_numpy = batches(env, policy)
    with fake_gpus():
        here, on_workers = (batches(env, policy.to("cuda"), n_parallel=n) for n in (1, 2))
    assert len(set(batches_seen)) == 1
    assert_same(here, on_workers)
    for batch, expected in zip(here, in_numpy, strict=True):
        np.testing.assert_allclose(batch.steps["actions"], expected.steps["actions"], atol=1e-5)


def test_each_task_acts_with_its_own_weights(all_are_large, batches_seen):
    policy = MLPPolicy(Walk, (4,))
    params = [{name: sign * w for name, w in policy.named_parameters()} for sign in (1, -1)]
    run = partial(sample, Walk, 12, n_envs=3 * 2, seed=1, call={"params": params})
    in_numpy = run(policy)
    with fake_gpus():
        here, on_workers = (run(policy.to("cuda"), n_parallel=n) for n in (1, 3))
    assert batches_seen
    assert_same(here, on_workers)
    np.testing.assert_allclose(here.steps["actions"], in_numpy.steps["actions"], atol=1e-5)


@pytest.mark.parametrize(("n_envs", "is_on_gpu"), [(8, False), (16, True)])
def test_the_choice_follows_the_number_of_weights_times_that_of_envs(
    n_envs, is_on_gpu, batches_seen
):
    with fake_gpus():
        policy = MLPPolicy(Walk, (512, 512)).to("cuda")
        sample(Walk, n_envs, policy, n_envs=n_envs, whole_paths=False)
    assert bool(batches_seen) == is_on_gpu


def test_a_small_policy_follows_its_weights_with_one_read_a_batch():
    with fake_gpus() as gpus:
        policy = MLPPolicy(Walk, (4,), normalize_obs=True).to("cuda")
        first, obs = policy.make_actor(deterministic=True), np.float32([[0.3, -2]])
        policy.set_param_values({k: w + 1 for k, w in policy.named_parameters()})
        policy.obs_stats.update(np.float32([[1, 2], [3, 7]]))
        gpus.reads.clear()
        actor = policy.make_actor(deterministic=True)
        assert gpus.reads.total() == 1 and actor is first
        expected = policy.distribution({"observations": obs}).mean.detach().cpu()
    np.testing.assert_allclose(actor.act(obs, 0 * obs, np.arange(1))[0], expected, atol=1e-5)


class Laplace(StochasticPolicy):
    def __init__(self):
        super().__init__(Walk)
        self.mean = torch.nn.Linear(2, 2)

    def forward(self, obs):
        return torch.distributions.Laplace(self.mean(obs), 0.5)


def test_a_policy_that_draws_from_torchs_generator_acts_where_the_envs_are(all_are_large):
    with fake_gpus():
        sampler = VectorizedSampler(Walk, Laplace().to("cuda"), 4)
        assert "Laplace" in sampler._actor(sampler.policy, False, None).why_untraced
        assert isinstance(sampler._actor(sampler.policy, True, None), GpuActor)


def test_weights_that_are_nan_are_refused(all_are_large):
    policy = MLPQPolicy(Masked, (4,))
    policy.set_param_values(np.nan * policy.get_param_values())
    with fake_gpus(), pytest.raises(InputError, match="weights are nan"):
        sample(Masked, 4, policy.to("cuda"))


def disturbed_batches(folder, fault, **arguments):
    """The weights change between the batches, so a new worker cannot repeat the first two."""
    torch.manual_seed(0)
    env, found = make_env(Fragile, folder=str(folder)), []
    with fake_gpus():
        policy = GaussianGRUPolicy(env, 3).to("cuda")
        with VectorizedSampler(env, policy, 16, None, 4, False, seed=3, **arguments) as sampler:
            for number in range(4):
                if fault and number == 2:
                    (folder / f"a.{fault}").touch()
                found.append(list(sampler.obtain_samples()))
                policy.set_param_values({k: w + 0.1 for k, w in policy.named_parameters()})
    assert not list(folder.glob("a.*"))
    return found


@pytest.mark.parametrize(("fault", "timeout"), [("exit", None), ("sleep", 1)])
def test_a_lost_worker_is_replaced_and_changes_no_path(fault, timeout, tmp_path, all_are_large):
    found = disturbed_batches(tmp_path, fault, n_parallel=2, max_restarts=1, timeout=timeout)
    assert_same(found, disturbed_batches(tmp_path, None))


def test_a_lost_worker_is_an_error_without_restarts(tmp_path, all_are_large):
    with pytest.raises(WorkerError, match="SIGKILL"):
        disturbed_batches(tmp_path, "exit", n_parallel=2)


def test_an_envs_exception_arrives_while_another_worker_waits_for_actions(all_are_large):
    with fake_gpus(), pytest.raises(TypeError, match="add"):
        policy, call = MLPPolicy(Walk, (4,)).to("cuda"), {"reset_args": [0.1, "no number"]}
        sample(Walk, 8, policy, n_envs=2, n_parallel=2, call=call)


def launcher(variant):
    sizes = {"n_itr": variant["n_itr"], "batch_size": 15, "n_epochs": 1, "eval_episodes": 2}
    policy = conv_policy()
    small(PPO, Catch, policy, whole_paths=False, device="cuda", eval_interval=2, **sizes).train()


def test_a_run_resumes_exactly_on_another_number_of_workers(batches_seen):
    with fake_gpus():
        whole = run_experiment(launcher, {"n_itr": 3}, log_dir="whole", seed=1)
        run_experiment(launcher, {"n_itr": 1}, log_dir="cut", seed=1)
        resume_experiment("cut", n_itr=3, n_parallel=2, trusted=True)
    assert batches_seen and table("cut") == table(whole)
