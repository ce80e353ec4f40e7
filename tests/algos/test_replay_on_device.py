"""Off-policy algorithms on envs of tensors, and on a GPU."""

from collections import Counter

import numpy as np
import pytest
import torch

from rlkit import (
    DQN,
    SAC,
    TD3,
    PathBatch,
    make_vec_env,
    resume_experiment,
    run_experiment,
    set_seed,
)
from rlkit.arrays import map_leaves
from tests.data.replay.test_agreement import stored
from tests.data.replay.test_tensors import held
from tests.envs.test_batch import Slide
from tests.fake_gpu import fake_gpus
from tests.helpers import assert_same, rows_of, small_continuous, small_dqn, table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
OWN = ("rlkit.data.replay", *(f"rlkit.algos.{name}" for name in ("off", "dqn", "sac", "td3", "q_")))


class Halving(SAC):
    def process_paths(self, itr, paths):
        return [path | {"rewards": path["rewards"] / 2} for path in paths]


def make(kind, tensors_on=None, **arguments):
    """The algorithm, whose batches are tensors on a device if that is given."""
    algo = (small_dqn if kind is DQN else small_continuous)(algo=kind, n_step=2, **arguments)
    if tensors_on:
        obtain = algo.obtain_samples
        algo.obtain_samples = lambda itr: held(list(obtain(itr)), tensors_on)
    return algo


def own(counts):
    return Counter({line: n for line, n in counts.items() if line.startswith(OWN)})


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("kind", [DQN, SAC, TD3, Halving])
def test_reads_and_uploads_do_not_grow_with_the_updates(kind, prioritized):
    def counts(updates):
        set_seed(0)
        sizes = {"n_itr": 1, "batches_per_itr": 3, "updates_per_step": updates / 12}
        with fake_gpus() as gpus:
            algo = make(kind, "cuda", device="cuda", prioritized=prioritized, **sizes)
            algo.train()
            assert algo.total_updates == 2 * updates
            assert algo.replay.sample(1)["observations"].is_cuda
        return own(gpus.reads), own(gpus.uploads).total()

    assert counts(3) == counts(6)


@pytest.mark.parametrize("kind", [DQN, SAC])
def test_a_round_of_minibatches_from_the_host_is_one_upload(kind):
    with fake_gpus() as gpus:
        algo = make(kind, device="cuda", n_itr=1, batches_per_itr=3, updates_per_step=0.25)
        gpus.reads.clear(), gpus.uploads.clear()
        algo.train()
    assert algo.total_updates == 6 and own(gpus.uploads).total() == 2 and not own(gpus.reads)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("kind", [DQN, TD3])
def test_tensors_teach_what_arrays_teach(kind, prioritized):
    def weights(tensors_on):
        set_seed(0)
        rows_of(algo := make(kind, tensors_on, prioritized=prioritized, updates_per_step=0.5))
        return torch.nn.utils.parameters_to_vector(algo.policy.parameters())

    torch.testing.assert_close(weights("cpu"), weights(None))


def launcher(variant):
    env = make_vec_env(lambda num_envs: Slide(num_envs, tensors=True))
    replay = {"n_step": 2, "prioritized": True, "importance_exponent": 0.5}
    algo = small_continuous(env=env, updates_per_step=0.25, **replay, **variant)
    algo.train()
    assert torch.is_tensor(algo.replay.sample(1)["observations"])


def test_a_run_on_an_env_of_tensors_resumes_exactly():
    run_experiment(launcher, {"n_itr": 4}, log_dir="whole", seed=1)
    run_experiment(launcher, {"n_itr": 2}, log_dir="run", seed=1)
    resume_experiment("run", n_itr=4, trusted=True)
    assert table("run") == table("whole")


def test_paths_that_a_hook_has_edited_lose_the_time_outs_that_lack_an_observation():
    """Each episode has three steps, with the rewards 2, 4 and 6, and the batches have two."""

    def obtain_samples(itr):
        batch = PathBatch.from_paths(obtain(itr))
        steps, stops, endings = batch.held_arrays
        is_out = endings["truncated"]
        last = np.where(is_out[:, None], steps["observations"][stops - 1], batch.last_observations)
        endings = endings | {"has_last_observation": ~is_out, "last_observation": last}
        steps = map_leaves(np.copy, steps) | {"rewards": 2.0 + 2 * steps["timesteps"]}
        return PathBatch.from_arrays(steps, batch.lengths, endings)

    sizes = {"n_itr": 1, "batches_per_itr": 3, "batch_size": 2, "n_envs": 1, "warmup_steps": 9}
    algo = make(Halving, env=make_vec_env(Still), discount=0.5, max_path_length=3, **sizes)
    obtain, algo.obtain_samples = algo.obtain_samples, obtain_samples
    algo.train()
    steps = stored(algo.replay)
    assert_same(steps["rewards"], np.float32([1 + 2 / 2, 2] * 2))
    assert_same(steps["discounts"], np.float32([0.25, 0.5] * 2))
    assert steps["next_observations"][:, 1].tolist() == [2] * 4  # the env's clock


class Still(Slide):
    def step(self, rows, actions):
        return super().step(rows, 0 * actions + 2)
