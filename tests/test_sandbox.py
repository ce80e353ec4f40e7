import ast
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch

import rlkit
from rlkit import TRPO, GaussianMLPPolicy, RandomPolicy, VectorizedSampler, evaluate, load_progress
from rlkit.training.loop import TrainingLoop
from sandbox import (
    count_exploration,
    distillation,
    gated,
    lagrangian_trpo,
    start_states,
    torch_pendulum,
)
from tests.helpers import ROOT, rows_of, sample, small, table
from tests.toy_envs import Count


def test_the_sandbox_imports_public_names_alone():
    nodes = [n for file in ROOT.glob("sandbox/*.py") for n in ast.walk(ast.parse(file.read_text()))]
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith("rlkit")]
    assert {node.module for node in imports} == {"rlkit"}
    assert {name.name for node in imports for name in node.names} <= set(dir(rlkit))


def test_the_grid_launcher_sweeps_a_function_that_trains(monkeypatch):
    def first_entry(fn, grid, seeds, exp_prefix):
        return [
            rlkit.run_experiment(fn, grid.variants()[0] | {"n_itr": 1}, exp_prefix, seed=seeds[0])
        ]

    monkeypatch.setitem(vars(rlkit), "run_sweep", first_entry)
    names = runpy.run_path(str(ROOT / "sandbox/vpg_grid.py"))
    assert load_progress(names["runs"][0])["TotalEnvSteps"][0] >= 2000


@pytest.mark.parametrize(
    "launcher", ["trpo_hopper", "maml_point", "maml_cheetah", "lagrangian_trpo", "torch_pendulum"]
)
def test_a_launcher_runs_for_one_iteration(launcher, monkeypatch):
    monkeypatch.setattr(TrainingLoop, "_is_finished", lambda self: self.current_itr >= 1)
    # The paper's sizes take minutes.
    adapt, build = rlkit.adapt, rlkit.MAMLTRPO
    few = {"n_tasks": 2, "paths_per_task": 2}
    stand_ins = {
        "adapt": lambda *args, **kwargs: adapt(*args, **kwargs | few),
        "MAMLTRPO": lambda *args, **kwargs: build(*args, **kwargs | {"meta_batch_size": 2}),
    }
    for name, stand_in in stand_ins.items() if launcher == "maml_point" else ():
        monkeypatch.setitem(vars(rlkit), name, stand_in)
    runpy.run_path(str(ROOT / f"sandbox/{launcher}.py"), run_name="__main__")
    runs = [load_progress(file) for file in Path("data").rglob("progress.csv")]
    assert runs and all(run["TotalEnvSteps"][0] > 1000 for run in runs)


def test_a_student_with_memory_comes_close_to_a_teacher_that_saw_the_wind():
    teacher = rlkit.run_experiment(distillation.teach, {"n_itr": 15}, seed=1)
    variant = {"teacher": str(teacher), "n_itr": 10}
    student = rlkit.load_policy(rlkit.run_experiment(distillation.distil, variant, seed=1))
    env = rlkit.make_vec_env(distillation.Drones)
    policies = rlkit.load_policy(teacher), student
    taught, learned = (evaluate(each, env, 64, seed=0)["returns"].mean() for each in policies)
    assert student.observation_selection.keys == ("policy",) and learned > 0.8 * taught > 20


def test_the_gated_learner_learns_from_its_own_steps_and_needs_the_oracle_less(monkeypatch):
    algo, learnt_from, update = gated.build(n_itr=25), [], TRPO.optimize_policy

    def watch(self, itr, steps):
        learnt_from.append(steps["observations"].numpy())
        update(self, itr, steps)

    monkeypatch.setattr(TRPO, "optimize_policy", watch)
    rows = rows_of(algo)
    assert not gated.pole_is_falling(np.concatenate(learnt_from)).any()
    assert rows[-1]["OracleShare"] < rows[0]["OracleShare"] / 2
    assert evaluate(algo.policy, algo.env)["returns"].mean() > 100


class Tempting(Count):
    """Pays the action, and costs as much again plus 1."""

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        return observation, action[0], *ends, {"cost": 1 + action[0]}


@pytest.mark.parametrize(("limit", "low", "high"), [(3, 2.3, 3.7), (100, 5.5, 6)])
def test_lagrangian_trpo_earns_what_the_cost_limit_allows(limit, low, high):
    policy = GaussianMLPPolicy(Tempting, (), learn_std=False, init_std=0.5)
    sizes = {"n_itr": 150, "batch_size": 150, "n_envs": 10, "multiplier_lr": 0.3}
    rows = rows_of(
        small(lagrangian_trpo.LagrangianTRPO, Tempting, policy, cost_limit=limit, **sizes)
    )
    assert low < np.mean([row["costAverage"] for row in rows[50:]]) <= high


def test_rollouts_begin_at_the_given_states_and_times():
    env = start_states.cheetah(horizon=12)
    with VectorizedSampler(env, RandomPolicy(env), 60, n_envs=2) as sampler:
        (recorded,) = sampler.obtain_samples(n_paths=1)
        starts = start_states.starts_along(recorded)
        paths = start_states.rollouts_from(sampler, [starts[2], starts[8]])
        assert [len(path["rewards"]) for path in paths] == [9, 3]
        for path in [*paths, *start_states.batch_from(sampler, starts)]:
            time = path["env_infos"]["time"][0] - 1
            assert np.array_equal(path["observations"][0], recorded["observations"][time])
            assert path["truncated"] and len(path["rewards"]) == 12 - time


def test_the_embedding_predicts_held_out_actions_and_gives_each_cell_few_codes_of_its_own():
    corridor = count_exploration.Corridor(8)
    embedding, accuracy = count_exploration.pretrain(rlkit.make_env(corridor))
    assert accuracy > 0.7  # in the first cell, going back and staying look the same
    corridor.reset(seed=0)
    codes = []
    for corridor.cell in range(5):
        observations = np.array([corridor.observe() for _ in range(20)])
        codes.append(set(embedding.codes(observations)))
        # Over seeds this is 0.44 to 0.47, and it is 0.35 before training.
        assert (embedding(torch.tensor(observations)) - 0.5).abs().mean() > 0.4
    # Over twelve seeds, the 20 noisy views of a cell get at most 2 to 8 codes.
    assert max(map(len, codes)) <= 8 and len(set.union(*codes)) == sum(map(len, codes))


def test_the_count_bonus_solves_a_corridor_that_plain_dqn_does_not():
    def solved(bonus):
        variant = {"bonus": bonus, "length": 16, "n_timesteps": 20_000}
        run_dir = rlkit.run_experiment(count_exploration.experiment, variant, seed=0)
        result = evaluate(rlkit.load_policy(run_dir), count_exploration.Corridor)
        return np.mean(result["returns"] >= 1)

    assert solved(bonus=True) >= 0.8 and solved(bonus=False) == 0


def test_each_step_of_the_torch_pendulum_is_one_of_gymnasiums():
    single, env = (
        gymnasium.make("Pendulum-v1").unwrapped,
        rlkit.make_vec_env(torch_pendulum.Pendulums),
    )
    paths = sample(env, 30, n_envs=3, max_path_length=5)
    assert len({path["observations"][0, 0] for path in paths}) == 6
    for path in paths:
        seen = np.vstack([path["observations"], path["last_observation"]])
        for step, (cos, sin, speed) in enumerate(path["observations"]):
            single.state = np.arctan2(sin, cos), speed
            obs, reward, *_ = single.step(path["actions"][step])
            np.testing.assert_allclose(
                [*obs, reward], [*seen[step + 1], path["rewards"][step]], atol=1e-4
            )


@pytest.mark.filterwarnings("error")
def test_a_run_on_the_torch_pendulum_resumes_exactly():
    def run(name, n_itr):
        def train(variant):
            env = rlkit.make_vec_env(torch_pendulum.Pendulums, 2)
            small(rlkit.PPO, env, n_itr=n_itr, whole_paths=False).train()

        return rlkit.run_experiment(train, log_dir=name, seed=1, resume=True)

    run("parts", 2)
    assert table(run("parts", 4)) == table(run("whole", 4))


class Reach(gymnasium.Env):
    """Keeps to Meta-World's contract. Any first step reaches a goal that is a training task."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def set_task(self, task):
        self.task = task

    def reset(self, *, seed=None, options=None):
        self.is_solved = self.task == "training"
        return np.zeros(2, np.float32), {}

    def step(self, action):
        success, self.is_solved = float(self.is_solved), False
        return np.float32(action), float(action[0]), False, False, {"success": success}


def test_the_mt10_launcher_gives_each_task_its_own_goals(monkeypatch, capsys):
    class Goal(str):
        env_name = property(lambda self: "reach" if self == "training" else "push")

    goals = [Goal("training"), Goal("too far")]
    mt10 = SimpleNamespace(train_classes={"reach": Reach, "push": Reach}, train_tasks=goals)
    monkeypatch.setitem(sys.modules, "metaworld", SimpleNamespace(MT10=lambda seed: mt10))
    names = runpy.run_path(str(ROOT / "sandbox/multitask_metaworld.py"))
    names["main"](names["VARIANT"] | {"n_itr": 1, "max_path_length": 3, "batches_per_itr": 1})
    assert capsys.readouterr().out.endswith(
        "EvalSuccessRate: 50%\nreach/EvalSuccessRate: 100%\npush/EvalSuccessRate: 0%\n"
    )


def test_the_metaworld_launcher_reports_success_on_the_held_out_tasks(monkeypatch, capsys):
    classes = {"reach-v3": Reach}
    tasks = {"train_tasks": ["training"] * 3, "test_tasks": ["held out"] * 2}
    ml1 = SimpleNamespace(train_classes=classes, test_classes=classes, **tasks)
    monkeypatch.setitem(sys.modules, "metaworld", SimpleNamespace(ML1=lambda name, seed: ml1))
    names = runpy.run_path(str(ROOT / "sandbox/maml_metaworld.py"))
    names["main"](names["VARIANT"] | {"n_itr": 2, "max_path_length": 3, "eval_episodes": 2})
    assert capsys.readouterr().out.endswith(
        "training goals: 100% before adapting, 100% after.\n"
        "On held-out goals, after adapting: 0%, and 0% without noise.\n"
    )
