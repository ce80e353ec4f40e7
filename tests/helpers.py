import csv
import gc
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

from rlkit import (
    DQN,
    MAMLTRPO,
    METRPO,
    SAC,
    TRPO,
    BatchPolopt,
    ContinuousMLPQFunction,
    DeterministicMLPPolicy,
    DynamicsEnsemble,
    LinearFeatureBaseline,
    MLPPolicy,
    MLPQPolicy,
    PathBatch,
    RandomPolicy,
    StochasticPolicy,
    TanhGaussianMLPPolicy,
    VectorizedSampler,
    logger,
    make_env,
)
from tests.toy_envs import Glide, Masked, Walk

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "SDL_VIDEODRIVER": "dummy"}


class FixedBaseline:
    """V(s) = 10 + 2s"""

    def fit(self, paths):
        pass

    def predict(self, path):
        return 10 + 2 * path["observations"][:, 0]


class OwnGaussian(StochasticPolicy):
    def __init__(self, env_spec, dropout=0.0, normalize_obs=False):
        super().__init__(env_spec, normalize_obs)
        n_in, n_out = self.observation_space.flat_dim, self.action_space.flat_dim
        self.mean = nn.Sequential(nn.Linear(n_in, 8), nn.Dropout(dropout), nn.Linear(8, n_out))
        self.std = nn.Parameter(torch.ones(n_out))

    def forward(self, obs):
        return torch.distributions.Normal(self.mean(obs), self.std)


class Recorder(BatchPolopt):
    """Learns nothing, and keeps what it was shown."""

    not_saved = ("seen",)

    def init_opt(self):
        self.seen = []

    def optimize_policy(self, itr, samples_data):
        self.seen.append(samples_data)


class Reinforce(BatchPolopt):
    """A user's subclass that holds much state, and saves none of it itself."""

    def init_opt(self):
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=1e-2)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.rng = np.random.default_rng(3)
        self.history = {"losses": []}

    def optimize_policy(self, itr, samples_data):
        log_prob = self.policy.distribution(samples_data).log_prob(samples_data["actions"])
        weights = torch.rand(len(log_prob)) + self.rng.random() + np.random.random()
        loss = -(weights * log_prob * samples_data["advantages"]).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        self.history["losses"].append(loss.item())
        logger.record_tabular("Loss", loss)
        logger.record_tabular("MeanLoss", np.mean(self.history["losses"]))


def sample(env, batch_size, policy=None, *, call=None, **arguments):
    env = make_env(env)
    arguments = {"n_envs": 1, "max_path_length": 50} | arguments
    with VectorizedSampler(env, policy or RandomPolicy(env), batch_size, **arguments) as sampler:
        return sampler.obtain_samples(0, **(call or {}))


def small(algo=TRPO, env=Walk, policy=None, baseline=None, **arguments):
    """An algorithm whose iterations take milliseconds."""
    env = make_env(env)
    policy = policy or MLPPolicy(env.spec, (8,), normalize_obs=True)
    arguments = {"n_itr": 3, "batch_size": 60, "n_envs": 3, "max_path_length": 15} | arguments
    return algo(env, policy, baseline or LinearFeatureBaseline(env.spec), **arguments)


def small_maml(algo=MAMLTRPO, env=Walk, policy=None, **arguments):
    env = make_env(env)
    policy = policy or MLPPolicy(env.spec, (8,), normalize_obs=True)
    sizes = {"n_itr": 3, "meta_batch_size": 3, "paths_per_task": 4, "max_path_length": 8}
    return algo(env, policy, LinearFeatureBaseline(env.spec), **sizes | arguments)


def rows_of(algo):
    rows = []
    algo.train([lambda algo, itr, row: rows.append(row)])
    return rows


def table(run_dir):
    """The CSV as text, without its time columns."""
    with open(Path(run_dir) / "progress.csv", newline="") as file:
        rows = list(csv.reader(file))
    return [[c for name, c in zip(rows[0], row, strict=True) if "Time" not in name] for row in rows]


def files_of(run_dir):
    skipped = ("debug.log", ".lock")
    return {f.name: f.read_bytes() for f in Path(run_dir).iterdir() if f.name not in skipped}


def assert_same(a, b):
    """Equal in structure, dtype and every bit."""
    assert type(a) is type(b) or {type(a), type(b)} == {list, PathBatch}
    if isinstance(a, dict):
        assert list(a) == list(b)
        assert_same(list(a.values()), list(b.values()))
    elif isinstance(a, list | tuple):
        for left, right in zip(a, b, strict=True):
            assert_same(left, right)
    elif isinstance(a, np.ndarray | torch.Tensor):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(a, b, strict=True)
    else:
        assert a == b


def write_script(source, name="launcher.py"):
    Path(name).write_text(textwrap.dedent(source))
    return name


def start_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=ENVIRONMENT, stdout=pipe, stderr=pipe, text=True)


def python(*arguments, status=0):
    with start_python(*arguments) as process:
        out, err = process.communicate()
    assert process.returncode == status, err
    return out


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def small_dqn(env=Masked, policy=None, algo=DQN, **arguments):
    env = make_env(env)
    sizes = {"n_itr": 3, "batch_size": 12, "n_envs": 3, "batches_per_itr": 2, "warmup_steps": 12}
    sizes |= (
        {"minibatch_size": 8, "replay_capacity": 70, "target_interval": 4}
        if issubclass(algo, DQN)
        else {}
    )
    return algo(env, policy or MLPQPolicy(env.spec, (8,)), **sizes | arguments)


def small_continuous(algo=SAC, env=Walk, width=8, **arguments):
    env = make_env(env)
    kind = TanhGaussianMLPPolicy if issubclass(algo, SAC) else DeterministicMLPPolicy
    networks = (n(env, (width,), normalize_obs=True) for n in (kind, ContinuousMLPQFunction))
    sizes = {"n_itr": 3, "batch_size": 12, "n_envs": 3, "batches_per_itr": 2, "warmup_steps": 12}
    return algo(env, *networks, **sizes | {"minibatch_size": 8, "replay_capacity": 70} | arguments)


def small_model_based(algo=METRPO, env=Glide, **arguments):
    env = make_env(env)
    parts = MLPPolicy(env, (8,), normalize_obs=True), LinearFeatureBaseline(env)
    dynamics = DynamicsEnsemble(env, 2, (), learning_rate=0.1, max_epochs=30)
    sizes = {"n_itr": 3, "batch_size": 20, "n_envs": 2, "max_path_length": 10}
    sizes |= {"policy_steps": 2, "imagined_batch_size": 40}
    return algo(env, *parts, dynamics, **sizes | arguments)


class Calls:
    """Counts Python's and C's calls between `start` and `stop`.

    The collector rests meanwhile, because it would run the finalisers of earlier tests' objects.
    """

    def start(self):
        self.n = 0
        gc.disable()
        sys.setprofile(self.note)

    def note(self, frame, event, argument):
        self.n += event in ("call", "c_call")

    def stop(self, *_):
        sys.setprofile(None)
        gc.enable()


def count_calls(function):
    (calls := Calls()).start()
    try:
        function()
    finally:
        calls.stop()
    return calls.n
