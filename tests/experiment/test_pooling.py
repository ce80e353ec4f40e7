"""Two learners against one. A process takes seconds to start, so one pair works out all the cases.

A case is a function whose result must not depend on the number of learners. With three envs,
learner 0 has one and learner 1 has two, and whole paths have random lengths.
"""

import pickle
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation
from torch import nn

import rlkit
from rlkit import GradientStep, logger, minibatches, resume_experiment, run_experiment, traceable
from rlkit.logger.state import State, states
from rlkit.networks.distributions import central_action
from rlkit.networks.statistics import RunningStats
from rlkit.run.context import Context, activate, current
from rlkit.run.learners import Learners
from tests.fake_gpu import fake_gpus
from tests.helpers import rows_of, small, small_continuous, small_dqn, small_maml, table
from tests.toy_envs import Walk
from tests.toy_simulators import IsaacLab
from tests.toy_vectors import Drift, vector_of

WHOLE = 10**6  # a minibatch size that takes the whole batch


@contextmanager
def outside_the_run(learners):
    """A block in which `train` can be called again, and writes nothing."""
    states.append(State(console="none"))
    try:
        with activate(Context(learners=learners, compiler=current().compiler), seed=3):
            yield
    finally:
        states.pop()


def state_of(*modules):
    return {
        f"{number} {name}": value.detach().double().cpu().numpy()
        for number, module in enumerate(modules)
        for name, value in module.state_dict().items()
    }


def trained(build, *args, **kwargs):
    algo = build(*args, **{"n_itr": 2} | kwargs)
    rows = rows_of(algo)
    columns = {name: [row[name] for row in rows] for name in rows[-1] if "Time" not in name}
    return columns | state_of(
        *(x for x in (algo.policy, algo.baseline) if isinstance(x, nn.Module))
    )


def own_rows(batch, first_has=3):
    learners = current().learners
    rows = [slice(first_has), slice(first_has, None)][learners.rank]
    return {key: x[rows] for key, x in batch.items()} if learners.count > 1 else batch


# On-policy


def with_critic(algo, **arguments):
    baseline = rlkit.MLPBaseline(rlkit.make_env(Walk), (8,), n_epochs=3, minibatch_size=WHOLE)
    return small(algo, baseline=baseline, **arguments)


def recurrent_ppo(**arguments):
    policy = rlkit.GaussianGRUPolicy(rlkit.make_env(Walk), hidden_dim=4)
    return small(rlkit.PPO, policy=policy, n_epochs=2, **arguments)


class EditsEnv0(rlkit.TRPO):
    def log_diagnostics(self, paths):
        logger.record_tabular_misc_stat("Reward", paths.steps["rewards"])
        if 0 in paths.env_indices:
            paths[0]["rewards"] = 2 * paths[0]["rewards"]


class OwnTrustRegion(rlkit.TRPO):
    def optimize_policy(self, itr, samples_data):
        weights, loss = list(self.policy.parameters()), partial(self.loss, samples_data)
        gradient = torch.cat([each.ravel() for each in torch.autograd.grad(loss(), weights)])
        step = self.optimizer.natural_step(self.fisher_product(samples_data), gradient, 0.1)
        result = self.optimizer.line_search(
            weights, step, loss, self.constraint(samples_data), 0.01
        )
        assert result.backtracks > 0 and not result.rejected


class OwnSampler(rlkit.VectorizedSampler):
    def obtain_samples(self, itr):
        return super().obtain_samples(itr, n_paths=7)


def normalized_walk():
    return NormalizeObservation(Walk())


def effort(policy, batch):
    return policy.distribution(batch).mean.square().mean()


DAMPED = {"optimizer_args": {"reg_coeff": 0.1, "cg_iters": 4}}  # which keeps rounding errors small
TERMS = {"extra_losses": [rlkit.LossTerm("Effort", effort, 10.0)]}
CASES = {
    "VPG": partial(trained, small, rlkit.VPG, positive_adv=True, max_grad_norm=0.01, **TERMS),
    "TRPO": partial(trained, with_critic, rlkit.TRPO, step_size=1.0, **DAMPED),
    "pieces of TRPO": partial(trained, small, OwnTrustRegion, **DAMPED),
    "edited paths": partial(trained, small, EditsEnv0, **DAMPED),
    "PPO": partial(
        trained,
        with_critic,
        rlkit.PPO,
        minibatch_size=WHOLE,
        learning_rate=0.01,
        target_kl=0.005,
        desired_kl=0.002,
    ),
    "recurrent PPO": partial(trained, recurrent_ppo, minibatch_size=WHOLE),
    "A2C": partial(trained, with_critic, rlkit.A2C, updates_per_itr=3),
    "sampler_cls": partial(trained, small, rlkit.VPG, normalized_walk, sampler_cls=OwnSampler),
    "shards": lambda: trained(small, rlkit.VPG, vector_of(Walk, n_shards=2), n_envs=5),
    "MAML-TRPO": partial(trained, small_maml, **DAMPED),
    "MAML-PPO": partial(trained, small_maml, rlkit.MAMLPPO, n_epochs=2),
}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def maml_with_a_term():
    result = trained(small_maml, rlkit.MAMLVPG, **TERMS)
    return {name: value for name, value in result.items() if name != "EffortLoss"}


# Off-policy


class SACWithoutNoise(rlkit.SAC):
    @traceable
    def draw_actions(self, observations):
        actions = central_action(self.policy.distribution({"observations": observations}))
        return actions, -actions.square().sum(1)


def updated(build, *args, **kwargs):
    """The networks after a warm-up, and then some updates on one minibatch."""
    algo = build(*args, n_itr=1, warmup_steps=100, replay_capacity=300, **kwargs)
    (row,) = rows_of(algo)
    _, chunks = algo.replay.steps_since(0)
    parts = algo.learners.gather(next(chunks))
    batch = {key: torch.tensor(np.concatenate([part[key] for part in parts])) for key in parts[0]}
    order = batch["next_observations"].sum(1).argsort()
    batch = own_rows({key: x[order] for key, x in batch.items()} | {"weights": torch.ones(24)})
    for algo.total_updates in range(6):
        algo.optimize_policy(0, batch)
    step = algo._gradient_step if isinstance(algo, rlkit.DQN) else algo.critic_step
    assert step.traced
    networks = [value for value in vars(algo).values() if isinstance(value, nn.Module)]
    return state_of(*networks) | {"size": row["ReplaySize"], "T": getattr(algo, "temperature", 0)}


class WalkInSteps(Walk):
    action_space = spaces.Discrete(3)


CASES["DQN"] = partial(updated, small_dqn, WalkInSteps, max_grad_norm=0.1)
CASES["SAC"] = partial(updated, small_continuous, SACWithoutNoise)
CASES["TD3"] = partial(updated, small_continuous, rlkit.TD3, target_noise=0)


# Steps and statistics by themselves


def fitted(optimizer_class, first_has=3, max_grad_norm=1.0):
    """Only the last rows reach one weight, and no row reaches another."""
    model = nn.ModuleList([nn.Linear(2, 1) for _ in range(3)])
    x = torch.linspace(-1, 1, 20).reshape(10, 2)
    batch = own_rows({"x": x, "is_late": torch.arange(10) > 6}, first_has)

    def loss(batch):
        late = model[1](batch["x"])[:, 0] * batch["is_late"] if len(batch["x"]) > 3 else 0
        return (model[0](batch["x"])[:, 0] + late - 1).square().mean()

    step = GradientStep(loss, optimizer_class(model.parameters()), max_grad_norm)
    losses = [step(batch) for _ in range(3)]
    assert model[2].weight.grad is None
    return state_of(model) | {"losses": losses, "norms": step.grad_norms}


CASES["unreached weights"] = partial(fitted, partial(torch.optim.AdamW, lr=0.1, weight_decay=0.5))
CASES["no rows"] = partial(fitted, partial(torch.optim.SGD, lr=0.1), first_has=0)
CASES["closure"] = partial(
    fitted, partial(torch.optim.LBFGS, lr=0.1, max_iter=2), max_grad_norm=None
)


@case
def running_statistics():
    stats, rows = RunningStats(2), 1e6 + torch.linspace(0, 1, 20, dtype=torch.float64).view(10, 2)
    for first_has in 3, 0, 10:
        stats.update(own_rows({"x": rows}, first_has)["x"])
    return {"count": stats.count.item(), "mean": stats.mean - 1e6, "var": stats.var}


@case
def minibatch_count():
    batch = own_rows({"observations": torch.arange(50.0)[:, None]})
    parts = current().learners.gather([each["observations"] for each in minibatches(batch, 8)])
    whole = [torch.cat(each) for each in zip(*parts, strict=True)]
    return {"count": len(whole), "rows": torch.cat(whole).ravel().sort().values}


# Facts that hold for two learners. These assert, and give nothing to compare.


class NotesSteps(rlkit.PPO):
    def optimize_policy(self, itr, samples_data):
        super().optimize_policy(itr, samples_data)
        assert self._gradient_step.traced


def minibatch_steps_are_replayed_at_one_pooling_each():
    counts = []
    for n_epochs in 2, 3:
        before, _ = current().learners.traffic
        torch.manual_seed(0)
        options = {"whole_paths": False, "recompute_advantages": False, "n_envs": 4, "n_itr": 1}
        rows_of(with_critic(NotesSteps, n_epochs=n_epochs, minibatch_size=10, **options))
        counts.append(current().learners.traffic[0] - before)
    assert counts[1] - counts[0] == 6 + 1  # and one for the number of steps


def weights_stay_equal_however_the_shares_fall():
    """The loop compares checksums after each iteration."""
    for build in (
        partial(with_critic, rlkit.PPO, minibatch_size=2, n_epochs=1),
        partial(recurrent_ppo, minibatch_size=8),
        partial(small, optimizer_args={"subsample_factor": 0.3}),
        partial(small_maml, optimizer_args={"subsample_factor": 0.3}, eval_interval=1),
        partial(small_continuous, rlkit.TD3),
        small_dqn,
        imitating_ppo,
    ):
        with outside_the_run(current().learners):
            rows_of(build(n_itr=1))


def imitating_ppo(n_itr):
    paths = rlkit.collect_demonstrations(Walk, rlkit.RandomPolicy(rlkit.make_env(Walk)), 4)
    algo = recurrent_ppo(extra_losses=[imitation := rlkit.ImitationLoss(paths)], n_itr=n_itr)
    imitation.pretrain(algo.policy, 1)
    return algo


class NormedBaseline(rlkit.NeuralBaseline):
    def __init__(self, env):
        super().__init__(env, n_epochs=1, minibatch_size=WHOLE, normalize_obs=False)
        self.norm, self.head = nn.BatchNorm1d(2, momentum=1.0), nn.Linear(2, 1)

    def forward(self, obs):
        return self.head(self.norm(obs))


def batch_norm_has_the_mean_of_all_steps():
    algo = small(baseline=NormedBaseline(rlkit.make_env(Walk)), n_itr=1)
    rows_of(algo)
    torch.testing.assert_close(algo.baseline.norm.running_mean, algo.policy.obs_stats.mean.float())


def importance_weights_have_one_normaliser():
    algo = small_dqn(n_itr=1, warmup_steps=100, prioritized=True, importance_exponent=1.0)
    rows_of(algo)
    indices = np.concatenate([steps["indices"] for steps in algo.replay.steps_since(0)[1]])
    algo.replay.update_priorities(indices, 1.0 + indices)
    ((steps, _),) = algo._draw_minibatches(1)
    assert (len(steps["indices"]), algo.replay.capacity) == [(2, 23), (6, 47)][algo.learners.rank]
    draws = len(steps["indices"]) * (1.0 + steps["indices"]) ** 0.6 / ((1.0 + indices) ** 0.6).sum()
    rarest = min(algo.learners.gather(draws.min().item()))
    np.testing.assert_allclose(steps["weights"], rarest / draws, 1e-4)


class NotesSeeds(IsaacLab):
    def reset(self, *, seed=None, options=None):
        self.last_seed = seed
        return super().reset(seed=seed, options=options)


def a_live_simulator_is_its_learners_shard():
    env = rlkit.make_vec_env(simulator := NotesSeeds(num_envs=4))
    algo = small(rlkit.PPO, env, n_envs=None, max_path_length=None, batch_size=40, n_epochs=1)
    algo._torch_seed = algo.learners.rank  # as if the launcher had seeded by rank
    assert [row["TotalEnvSteps"] for row in rows_of(algo)] == [40, 80, 120] and algo.n_envs == 8
    assert len(set(algo.learners.gather(simulator.last_seed))) == 2


FACTS = [
    minibatch_steps_are_replayed_at_one_pooling_each,
    weights_stay_equal_however_the_shares_fall,
    batch_norm_has_the_mean_of_all_steps,
    importance_weights_have_one_normaliser,
    a_live_simulator_is_its_learners_shard,
]


def work_out_all(variant):
    learners, results = current().learners, {}
    for name, function in (CASES | {fact.__name__: fact for fact in FACTS}).items():
        with outside_the_run(learners):
            results[name] = function()
    if not learners.rank:
        Path("results.pkl").write_bytes(pickle.dumps(results))


@pytest.fixture(scope="module")
def of_two_learners(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("pair")):
        with pytest.warns(UserWarning, match="only an algorithm's train"):
            run_experiment(work_out_all, n_learners=2, console="none")
        return pickle.loads(Path("results.pkl").read_bytes())


@pytest.mark.parametrize("name", CASES)
def test_two_learners_with_unequal_shares_get_what_one_gets(name, of_two_learners):
    with outside_the_run(Learners()):
        wanted = CASES[name]()
    assert of_two_learners[name].keys() == wanted.keys()
    for key, value in of_two_learners[name].items():
        np.testing.assert_allclose(value, wanted[key], 2e-4, 2e-5, err_msg=key)


def test_what_only_several_learners_do_has_held_in_both(of_two_learners):
    assert {fact.__name__ for fact in FACTS} <= of_two_learners.keys()


# Resuming


def ppo(variant):
    with_critic(rlkit.PPO, minibatch_size=16, n_epochs=2, whole_paths=False).train()


def sac(variant):
    algo = small_continuous(prioritized=True, replay_capacity=300)

    def record_contents(algo, itr, row):
        chunks = algo.learners.gather(next(algo.replay.steps_since(0)[1])["rewards"])
        logger.record_tabular("DifferentRewards", len(set(np.concatenate(chunks))))
        logger.record_tabular("StepsInStatistics", algo.policy.obs_stats.count)

    algo.train([record_contents])


@pytest.mark.parametrize("experiment", [ppo, sac])
def test_a_resume_is_exact(experiment):
    options = {"seed": 1, "n_learners": 2, "console": "none", "snapshot_mode": "all"}
    wanted = table(run := run_experiment(experiment, **options))
    (run / "itr_1.pt").replace(run / "params.pt")
    (run / "itr_2.pt").unlink()
    resume_experiment(run, trusted=True)
    assert table(run) == wanted and "snapshot of iteration 1" in (run / "debug.log").read_text()


def test_another_number_of_learners_shares_the_stored_steps_out():
    run = run_experiment(sac, seed=1, console="none")
    for n_learners, n_itr in (2, 4), (1, 5):
        with pytest.warns(UserWarning, match="so this resume is not exact: the envs"):
            resume_experiment(run, n_learners=n_learners, n_itr=n_itr, trusted=True)
    progress = rlkit.load_progress(run)
    steps, size = progress["TotalEnvSteps"], progress["ReplaySize"]
    assert list(progress["StepsInStatistics"]) == list(steps) == [24, 48, 72, 96, 120]
    assert list(progress["TotalUpdates"]) == list(steps - 12)
    # Where the buffer is cut in two, the next step of each env may lose its observation.
    assert list(progress["DifferentRewards"]) == list(size) and (steps - size).max() <= 3


# Without a second process


class Twin:
    """A link to a learner that always has the same as this one."""

    def reduce_tensor(self, tensor, rows):
        return tensor * (2 if rows is None else 1)

    def reduce_array(self, array, rows):
        return array * (2 if rows is None else 1)


def test_on_a_gpu_an_epoch_replays_its_gradients_and_reads_nothing():
    learners = Learners(0, 2)
    learners.link = Twin()
    with fake_gpus(graphs=True) as gpus, outside_the_run(learners):
        model = nn.Linear(1, 1).to("cuda")
        batch = {"observations": torch.ones(12, 1, device="cuda")}
        loss = traceable(lambda batch: model(batch["observations"]).square().mean())
        step = GradientStep(loss, torch.optim.SGD(model.parameters(), 0.1), max_grad_norm=1.0)
        step.take_epoch(batch, 8)
        gpus.reads.clear(), gpus.uploads.clear()
        step.take_epoch(batch, 8)
        assert step.traced and not gpus.reads and not gpus.uploads


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: small(sampler_cls=dict), "sampler_cls that subclasses VectorizedSampler"),
        (lambda: small_maml(meta_batch_size=1), "meta_batch_size is 1"),
        (lambda: small(env=rlkit.make_vec_env(IsaacLab(4)), n_envs=4), "have 8 rows"),
        (lambda: minibatches({"observations": torch.ones(4, 1)}, 1), "raise it to n_learners"),
    ],
)
def test_what_cannot_be_shared_out_is_refused(build, message):
    with outside_the_run(Learners(0, 2)), pytest.raises(ValueError, match=message):
        build()


class DriftWithTasks(Drift):
    def sample_tasks(self, n):
        return [0] * n

    def set_tasks(self, tasks):
        assert list(tasks) == [1, 1, 2, 2]


def test_a_share_of_a_vector_env_is_cut_at_the_edge_of_a_task():
    with outside_the_run(Learners(1, 2)):
        algo = small_maml(env=rlkit.make_vec_env(DriftWithTasks), paths_per_task=2)
        with algo.sampler as sampler:
            by_task = sampler.obtain_samples(n_paths=6, reset_args=[0, 1, 2], return_dict=True)
    assert {task: list(paths.env_indices) for task, paths in by_task.items()} == {
        1: [2, 3],
        2: [4, 5],
    }
