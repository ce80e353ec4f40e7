"""The four kinds of simulator, through stand-ins whose every observation is known."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import av
import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

import rlkit
from rlkit import (
    PPO,
    SAC,
    GaussianMLPPolicy,
    MLPBaseline,
    VectorizedSampler,
    evaluate,
    load_progress,
    make_vec_env,
    run_experiment,
)
from rlkit.checks import InputError
from rlkit.cli.main import main
from rlkit.run.files import read_json
from tests.fake_gpu import fake_gpus
from tests.helpers import rows_of, table
from tests.toy_simulators import FAILS_AT, KINDS, LIMIT, IsaacLab, ManiSkill, Mjlab, RslRl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def seen(env, flat):
    """The columns (row, episode, step, last action) of flat observations."""
    entries = env.spec.observation_entries()
    return flat[..., next(entry.columns for entry in entries if entry.space.shape == (4,))]


def paths_of(simulator, n_batches=4):
    env = make_vec_env(simulator)
    with VectorizedSampler(env, GaussianMLPPolicy(env, (4,)), 24, seed=0) as sampler:
        return env, [path for _ in range(n_batches) for path in sampler.obtain_samples(log=False)]


def ppo(simulator, **arguments):
    env = make_vec_env(simulator)
    arguments = {"n_itr": 3, "batch_size": 24, "n_epochs": 2, "seed": 0} | arguments
    return PPO(env, GaussianMLPPolicy(env, (4,)), MLPBaseline(env, (4,)), **arguments)


@pytest.mark.parametrize("kind", KINDS)
def test_every_step_is_labelled_truly_and_the_simulator_is_reset_once(kind):
    env, paths = paths_of(simulator := kind())
    assert simulator.n_resets == (kind is not RslRl)
    assert sum(len(path["rewards"]) for path in paths) == 4 * 24
    for path in paths:
        row, episode, step, _ = seen(env, path["observations"]).T
        assert (row == path["env_index"]).all() and np.ptp(episode) == 0
        assert step[1:].tolist() == path["timesteps"][1:].tolist()
        actions = path["actions"][:, 0].clip(env.action_space.low, env.action_space.high)
        np.testing.assert_allclose(path["rewards"], -((actions - 1) ** 2), 1e-5)
        n_steps, can_fail = path["timesteps"][-1] + 1, path["env_index"] % 2
        assert path["terminals"][-1] == (can_fail and n_steps >= FAILS_AT)
        assert path["truncated"] == (not can_fail and n_steps == LIMIT)


@pytest.mark.parametrize(
    ("simulator", "has_last"),
    [(IsaacLab(compute_final_obs=True), True), (ManiSkill(), True)]
    + [(kind(), False) for kind in (IsaacLab, Mjlab, RslRl)],
)
def test_a_time_out_has_its_true_last_observation_or_else_the_one_before(simulator, has_last):
    env, paths = paths_of(simulator)
    assert {path["truncated"] for path in paths} == {False, True}
    for path in paths:
        is_true = has_last or not (path["truncated"] or path["terminals"][-1])
        assert path["has_last_observation"] == is_true
        if is_true:
            before, last = seen(env, path["observations"][-1]), seen(env, path["last_observation"])
            assert last[:3].tolist() == [*before[:2], path["timesteps"][-1] + 1]
        else:
            assert (path["last_observation"] == path["observations"][-1]).all()


def test_with_a_finite_horizon_a_time_out_is_a_true_ending():
    _, paths = paths_of(Mjlab(is_finite_horizon=True))
    assert not any(path["truncated"] for path in paths)
    assert all(path["terminals"][-1] for path in paths if path["timesteps"][-1] == LIMIT - 1)


def test_clocks_start_at_random_and_those_short_episodes_are_not_counted():
    _, paths = paths_of(Mjlab(num_envs=24), n_batches=1)
    assert len({path["timesteps"][0] for path in paths}) >= 4
    rows = rows_of(ppo(Mjlab(num_envs=24), batch_size=24 * 4))
    assert all(FAILS_AT <= row["AveragePathLength"] <= LIMIT for row in rows)
    assert sum(row["NumTrajs"] for row in rows) > 24


@pytest.mark.parametrize("kind", [IsaacLab, Mjlab, RslRl])
def test_a_log_is_averaged_over_the_steps_that_reported_it_anew(kind):
    class Counting(kind):
        def move(self, actions):
            reported.append(int((ended := super().move(actions)).sum()))
            return ended

    reported = []
    rows = rows_of(ppo(Counting(num_envs=3), batch_size=18))
    counts = np.reshape(reported, (3, 6))
    assert (counts == 0).any()
    expected = counts.sum(1) / (counts > 0).sum(1)
    assert [row["Episode/ended"] for row in rows] == pytest.approx(expected)


def test_an_entry_that_is_written_in_place_is_new_when_its_value_is():
    class InPlace(RslRl):
        def step(self, actions):
            observations, rewards, dones, _ = super().step(actions)
            self.n_steps = getattr(self, "n_steps", 0) + 1
            log = self.extras.setdefault("log", {"level": torch.zeros(()), "name": "text"})
            log["level"].fill_({1: 1, 2: 1, 3: 1, 4: 1, 5: 1, 6: 5}[self.n_steps])
            return observations, rewards, dones, self.extras

    (row,) = rows_of(ppo(InPlace(), n_itr=1))
    assert row["level"] == 3 and "name" not in row


def test_maniskills_totals_and_successes_become_columns():
    row = rows_of(ppo(ManiSkill(num_envs=2), batch_size=30))[-1]
    assert row["episode/episode_len"] == (5 * FAILS_AT + 3 * LIMIT) / 8
    assert row["SuccessRate"] == 5 / 8


@pytest.mark.parametrize(
    ("kind", "of_policy", "of_critic"),
    [
        (IsaacLab, ("policy",), ("critic",)),
        (Mjlab, ("actor",), ("critic",)),
        (RslRl, ("state",), ("privileged_state",)),
    ],
)
def test_the_policy_and_the_critic_each_see_their_group(kind, of_policy, of_critic):
    algo = ppo(kind())
    assert algo.policy.observation_selection.keys == of_policy
    assert algo.baseline.value_inputs.selection.keys == of_critic
    teacher = GaussianMLPPolicy(algo.env, observation_keys=[*of_policy, *of_critic])
    assert len(teacher.observation_selection.indices) == 6


def test_maniskills_entries_are_no_groups():
    assert ppo(ManiSkill()).policy.observation_selection is None


def test_replay_leaves_out_a_time_out_whose_last_observation_is_unknown():
    env = make_vec_env(IsaacLab())
    networks = rlkit.TanhGaussianMLPPolicy(env, (4,)), rlkit.ContinuousMLPQFunction(env, (4,))
    algo = SAC(env, *networks, n_itr=2, batch_size=4, batches_per_itr=10, warmup_steps=60)
    algo.train()
    assert networks[1].observation_selection.keys == ("critic",)
    steps = {key: np.asarray(rows) for key, rows in algo.replay.sample(2000).items()}
    now, after = (seen(env, steps[key]) for key in ("observations", "next_observations"))
    goes_on = steps["discounts"] > 0
    assert (after[goes_on, 1] == now[goes_on, 1]).all() and (
        after[goes_on, 2] > now[goes_on, 2]
    ).all()
    assert set(now[now[:, 0] % 2 == 0, 2]) == {0, 1, 2, 3} and not goes_on.all()


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_plays_whole_episodes_even_on_a_simulator_that_cannot_be_reset(kind):
    algo = ppo(simulator := kind(), n_itr=1)
    algo.train()
    for _ in range(2):
        assert evaluate(algo.policy, simulator, 6)["lengths"].tolist() == [5, 5, 3, 3, 5, 3]
    assert evaluate(algo.policy, simulator, 8, max_path_length=4)["lengths"].sum() == 4 * 4 + 4 * 3


@pytest.mark.parametrize("kind", [IsaacLab, ManiSkill, RslRl])
def test_a_simulator_written_in_torch_resumes_exactly(kind):
    def run(name, n_itr):
        def experiment(_):
            ppo(kind(num_envs=3), n_itr=n_itr, batch_size=6, seed=None).train()

        return run_experiment(experiment, log_dir=name, seed=1, resume=True)

    for n_itr in 1, 2, 3:
        run("cut", n_itr)
    assert table(run("cut", 6)) == table(run("whole", 6))


def test_a_resume_compares_a_simulators_configuration_and_not_its_state():
    def run(n_itr, **config):
        def experiment(_):
            (simulator := Mjlab(log_dir=f"logs/{n_itr}", **config)).seen += n_itr
            ppo(simulator, n_itr=n_itr).train()

        run_experiment(experiment, log_dir="run", seed=1, resume=True)

    run(1, gravity=9.8)
    run(2, gravity=9.8)
    with pytest.raises(InputError, match="gravity"):
        run(3, gravity=1.6)


def test_a_simulator_with_an_engine_goes_on_from_new_episodes_with_its_counters():
    class WithEngine(Mjlab):
        def __init__(self):
            super().__init__()
            self.engine, self.common_step_counter = av.VideoFrame(2, 2), 0

        def step(self, actions):
            self.common_step_counter += 1
            return super().step(actions)

    def run(n_itr):
        def experiment(_):
            ppo(simulator := WithEngine(), n_itr=n_itr).train()
            rlkit.logger.log(f"The counter is {simulator.common_step_counter}")

        run_experiment(experiment, log_dir="run", seed=1, resume=True)

    run(2)
    with pytest.warns(UserWarning, match="not exact"):
        run(3)
    assert f"The counter is {3 * 6}" in Path("run/debug.log").read_text()


def test_evaluation_waits_for_new_episodes_in_a_simulator_without_clocks():
    class Hidden:
        num_actions, num_envs = 1, 2

        def __init__(self):
            inner = RslRl(2)
            self.get_observations, self.inner = inner.get_observations, inner

        def step(self, actions):
            return self.inner.step(actions)

    algo = ppo(simulator := Hidden(), n_itr=1, batch_size=4)
    algo.train()
    assert evaluate(algo.policy, simulator, 2)["lengths"].tolist() == [LIMIT, FAILS_AT]


def test_last_observations_that_a_wrapper_has_not_changed_are_not_used():
    def doubled(groups):
        return {name: 2 * rows for name, rows in groups.items()}

    simulator = IsaacLab(compute_final_obs=True)
    _, paths = paths_of(gymnasium.wrappers.TransformObservation(simulator, doubled, None))
    assert {path["has_last_observation"] for path in paths if path["truncated"]} == {False}
    _, paths = paths_of(gymnasium.wrappers.OrderEnforcing(simulator))
    assert all(path["has_last_observation"] for path in paths)


def test_a_float_that_is_written_at_each_step_counts_each_time_and_keeps_its_own_column():
    class Floats(RslRl):
        def step(self, actions):
            observations, rewards, dones, _ = super().step(actions)
            self.n_steps = getattr(self, "n_steps", 0) + 1
            self.extras.setdefault("log", {})["Entropy"] = torch.tensor(self.n_steps // 6.0).item()
            return observations, rewards, dones, self.extras

    (row,) = rows_of(ppo(Floats(), n_itr=1))
    assert row["Log/Entropy"] == pytest.approx(1 / 6) and row["Entropy"] > 1


def test_a_gpus_simulator_resumes_exactly_and_plays_a_single_episode():
    def run(name, n_itr):
        def experiment(_):
            algo = ppo(simulator := IsaacLab(3, "cuda"), n_itr=n_itr, seed=None, device="cuda")
            algo.train()
            assert evaluate(algo.policy, simulator, 1)["lengths"].tolist() == [LIMIT]

        with fake_gpus():
            return table(run_experiment(experiment, log_dir=name, seed=1, resume=True))

    run("cut", 1)
    assert run("cut", 2) == run("whole", 2)


@pytest.mark.parametrize("kind", [Mjlab, ManiSkill, RslRl])
def test_a_video_shows_one_episode_of_the_first_row(kind):
    (algo := ppo(simulator := kind(), n_itr=1)).train()
    rlkit.record_video(algo.policy, simulator, "film.mp4", n_episodes=2)
    with av.open("film.mp4") as video:
        shades = [frame.to_ndarray(format="rgb24").mean() for frame in video.decode(video=0)]
    np.testing.assert_allclose(shades, [0, 40, 80, 120, 160] * 2, atol=4)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: make_vec_env(Mjlab(auto_reset=False)), "auto_reset=True"),
        (lambda: ppo(Mjlab(), max_path_length=3).train(), "ends its own episodes"),
        (lambda: ppo(Mjlab(), n_envs=8), "has 4 rows"),
        (lambda: ppo(IsaacLab(), eval_interval=1), "evaluation cannot share"),
        (lambda: rlkit.make_env(lambda: Mjlab()), "use make_vec_env"),
        (lambda: make_vec_env("mjlab:Task"), "needs the package mjlab"),
    ],
)
def test_a_misuse_is_refused(misuse, message):
    with pytest.raises(InputError, match=message):
        misuse()


@dataclass
class Scene:
    num_envs: int = 1


@dataclass
class Config:
    scene: Scene = field(default_factory=Scene)
    rewards: dict = field(default_factory=lambda: {"upright": 1.0})
    seed: int | None = None


@pytest.fixture
def built(monkeypatch):
    """Stand in for the package mjlab, and give the configuration of each env that it builds."""

    def build(cfg, device, render_mode):
        configs.append(cfg)
        return Mjlab(cfg.scene.num_envs, device)

    configs = []
    registry = SimpleNamespace(list_tasks=lambda: ["Toy-Walk"], load_env_cfg=lambda task: Config())
    monkeypatch.setitem(sys.modules, "mjlab.tasks.registry", registry)
    monkeypatch.setitem(sys.modules, "mjlab.envs", SimpleNamespace(ManagerBasedRlEnv=build))
    return configs


def test_the_commands_take_a_task_of_mjlab_without_trust(built, capsys):
    small = ["--policy-args", '{"hidden_sizes": [8]}', "--baseline-args", '{"hidden_sizes": [8]}']
    small += ["--env-args", '{"rewards.upright": 2}']
    main(
        [
            *[
                "train",
                "ppo",
                "mjlab:Toy-Walk",
                "--n-envs",
                "6",
                "--n-itr",
                "2",
                "--log-dir",
                "run",
            ],
            *small,
        ]
    )
    variant = read_json(Path("run/variant.json"))
    assert (variant["batch_size"], variant["minibatch_size"]) == (6 * 24, 36)
    assert built[-1].scene.num_envs == 6 and built[-1].rewards == {"upright": 2}
    main(["resume", "run", "--n-itr", "3"])
    assert load_progress("run")["TotalEnvSteps"].tolist() == [144, 288, 432]
    main(["eval", "run", "--episodes", "2"])
    main(["eval", "run", "--video", "film.gif"])
    assert "length 4\n" in (out := capsys.readouterr().out) and "Wrote film.gif" in out
    main(["export", "run", "--output", "policy.onnx"])
    inputs = onnxruntime.InferenceSession("policy.onnx").get_inputs()
    assert [(each.name, each.shape[1]) for each in inputs] == [("observation.actor", 4)]


def test_a_misspelt_task_or_setting_is_named(built):
    with pytest.raises(InputError, match="Toy-Walk"):
        make_vec_env("mjlab:Toy-Wakl")
    with pytest.raises(InputError, match=r"no 'rewards\.uprite'.*upright"):
        make_vec_env("mjlab:Toy-Walk", **{"rewards.uprite": 1})
