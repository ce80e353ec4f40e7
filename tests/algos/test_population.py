"""CEM and CMA-ES."""

import sys

import cma
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rlkit
from rlkit import CEM, CMAES, MLPPolicy, VectorizedSampler, set_seed
from rlkit.cli.main import main
from rlkit.run.seeds import derive_generator
from tests.helpers import rows_of, table
from tests.toy_envs import Masked, Memory, Walk
from tests.toy_teams import Script, Signals

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Aim(gymnasium.Env):
    """It has one step, and pays more the nearer the action is to the target."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(-99, 99, (2,))

    def __init__(self, target=(1.0, -2.0), scale=1.0):
        self.target, self.scale = np.array(target), scale

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = -self.scale * np.square(action - self.target).sum()
        return np.zeros(1, np.float32), reward, True, False, {}


class Constant:
    """A policy without torch, whose weights are its action."""

    def __init__(self):
        self.weights = np.zeros(2)

    def get_actions(self, observations):
        return [self.weights] * len(observations), {}

    def get_param_values(self):
        return self.weights.copy()

    def set_param_values(self, values):
        self.weights = np.array(values)


def test_cem_fits_the_elite_of_one_call_of_the_sampler_by_hand():
    class Given(CEM):
        def draw_population(self, rng):
            return np.array([[9.0, 9], [1, -1], [0, 0], [3, -2]])

    algo = Given(Aim, Constant(), population_size=4, paths_per_member=3, elite_share=0.5, n_itr=1)
    (row,) = rows_of(algo)
    assert algo.policy.weights.tolist() == [2, -1.5] and algo.std.tolist() == [1, 0.5]
    assert (row["AverageReturn"], row["MaxReturn"]) == (-(185 + 1 + 5 + 4) / 4, -1)
    assert row["NumTrajs"] == row["TotalEnvSteps"] == 12
    assert algo.sampler.state_dict()["n_batches"] == 1


def test_cem_adds_the_extra_variance():
    algo = CEM(Aim, Constant(), population_size=4000, weight_std=3, extra_std=4)
    assert algo.draw_population(np.random.default_rng(0)).std(0) == pytest.approx(5, rel=0.05)


@pytest.mark.parametrize("algo", [CEM, CMAES])
def test_the_search_finds_the_optimum_of_the_shaped_rewards(algo):
    class Shaped(algo):
        def shape_rewards(self, itr, path):
            return path["rewards"] + 2 * path["actions"][:, 0]  # which moves it by 1

    search = Shaped(Aim, Constant(), population_size=12, weight_std=1, n_itr=30, seed=0)
    assert rows_of(search)[-1]["AverageReturn"] == pytest.approx(-1, abs=0.1)
    assert search.policy.weights == pytest.approx([2, -2], abs=0.03)


def test_a_member_plays_every_task_and_large_rewards_do_not_decide():
    def weights(scale):
        tasks = {"a": Aim, "b": rlkit.make_env(Aim, target=(-1.0, 2.0), scale=scale)}
        algo = CEM(rlkit.make_multitask_env(tasks), Constant(), population_size=8, n_itr=3, seed=0)
        assert {"a/AverageReturn", "b/AverageReturn"} <= rows_of(algo)[-1].keys()
        return algo.policy.weights

    assert weights(1000.0) == pytest.approx(weights(1.0))


@pytest.mark.parametrize("diagonal", [False, True])
def test_cma_es_restored_before_every_iteration_goes_as_the_package_does_alone(diagonal):
    def draw(*shape):
        return rng.standard_normal(shape)

    options = {"popsize": 8, "verbose": -9, "randn": draw, "seed": np.nan}
    alone = cma.CMAEvolutionStrategy([0, 0], 0.5, options | {"CMA_diagonal": diagonal})
    state = None
    for itr in range(15):
        algo = CMAES(Aim, Constant(), population_size=8, diagonal=diagonal, seed=0)
        algo.load_state_dict(state or algo.state_dict())
        population = algo.draw_population(derive_generator(itr))
        rng = derive_generator(itr)
        asked = alone.ask()
        assert np.array_equal(population, asked)
        costs = np.square(population - [1, -2]) @ [1, 30]
        alone.tell(asked, costs.tolist())
        algo.policy.set_param_values(algo.update_search(population, -costs))
        state = algo.state_dict()


def test_cma_es_leaves_no_files_no_prints_and_the_global_generator_alone(tmp_path, capsys):
    algo = CMAES(Aim, Constant(), population_size=4)
    np.random.seed(0)
    algo.init_opt()
    for itr in range(30):  # equal returns make the package warn, if it is allowed to
        algo.update_search(algo.draw_population(derive_generator(itr)), np.zeros(4))
    assert np.random.random() == np.random.RandomState(0).random()
    assert capsys.readouterr() == ("", "") and not list(tmp_path.iterdir())


def agents():
    return rlkit.AgentPolicies({agent: MLPPolicy(Signals, ()) for agent in "ab"})


@pytest.mark.parametrize(
    ("env", "make"),
    [
        (Walk, lambda: rlkit.DeterministicMLPPolicy(Walk, (3,))),
        (Masked, lambda: rlkit.MLPQPolicy(Masked, (3,))),
        (Walk, lambda: rlkit.GaussianLSTMPolicy(Walk, 2)),
        (Memory, lambda: rlkit.GRUQPolicy(Memory, 2, hidden_sizes=())),
        (Signals, lambda: MLPPolicy(Signals, ())),
        (Signals, agents),
    ],
)
def test_each_member_acts_as_a_policy_with_its_weights_does(env, make):
    def actions(**options):
        with VectorizedSampler(env, policy, 1, 6, n_envs=3, seed=0) as sampler:
            by_env = sampler.obtain_samples(
                n_paths=6, deterministic=True, return_dict=True, log=False, **options
            )
        return [batch.steps["actions"] for batch in by_env.values()]

    set_seed(0)
    algo = CEM(env, policy := make(), population_size=3, max_path_length=6, n_itr=1, weight_std=2)
    population = algo.draw_population(np.random.default_rng(0))
    together = actions(params=population)
    for member in 0, 2:
        policy.set_param_values(population[member])
        np.testing.assert_allclose(together[member], actions()[member], atol=1e-6)
    assert rows_of(algo)[0]["NumTrajs"] == 3


def test_recurrent_members_keep_their_states_where_a_batch_cuts_the_episodes():
    policy = rlkit.GaussianGRUPolicy(env := rlkit.make_env(Walk, stop_chance=0), 2)
    params = np.random.default_rng(0).normal(size=(2, len(policy.get_param_values())))

    def actions(n_batches):
        with VectorizedSampler(env, policy, 8 // n_batches, 9, 2, False, seed=0) as sampler:
            options = {"params": params, "deterministic": True, "log": False}
            batches = [sampler.obtain_samples(**options) for _ in range(n_batches)]
        return np.concatenate([paths[1]["actions"] for paths in batches])

    assert np.array_equal(actions(2), actions(1))


@pytest.mark.parametrize("name", ["cem", "cma-es"])
def test_a_preset_is_resumed_and_evaluated_without_trust(name):
    command = f"train {name} CartPole-v1 --population-size 4 --seed 1 --n-parallel 1"
    command += " --extra-std 0.1" * (name == "cem") + " --max-path-length 20 --vectorized"
    assert main(f"{command} --n-itr 2 --log-dir parts".split()) == 0
    assert main(["resume", "parts", "--n-itr", "4"]) == main(["eval", "parts"]) == 0
    assert main(f"{command} --n-itr 4 --log-dir whole".split()) == 0
    assert table("parts") == table("whole") and "WeightStd" in table("whole")[0]


def test_a_game_is_searched_only_if_its_agents_cooperate():
    for env, opponent in (Script, None), (Signals, "random"):
        with pytest.raises(ValueError, match="play against itself"):
            CEM(env, MLPPolicy(env, ()), eval_opponent=opponent)
    algo = CEM(Script, MLPPolicy(Script, ()), population_size=3, n_itr=1, eval_opponent="self")
    seen = []
    algo.update_search = lambda population, returns: seen.append(returns) or population[0]
    algo.train()
    assert seen[0].tolist() == [(121 + 333 + 77 + 7) / 4] * 3


def test_the_command_searches_a_policy_for_each_of_unlike_agents():
    env = "mpe/simple_speaker_listener-v4"
    run = rlkit.train("cem", env, n_itr=1, population_size=3, max_path_length=2, n_parallel=1)
    assert list(rlkit.load_policy(run).by_agent) == ["speaker_0", "listener_0"]


def test_what_cannot_work_is_refused_by_name(monkeypatch):
    with pytest.raises(ValueError, match="RandomPolicy has none"):
        CEM(Aim, rlkit.RandomPolicy(Aim))
    with pytest.raises(ValueError, match="n_envs must be a multiple of 32"):
        CEM(Aim, Constant(), n_envs=8)
    with pytest.raises(TypeError, match="whole episodes"):
        CEM(Aim, Constant(), batch_size=8)
    monkeypatch.setitem(sys.modules, "cma", None)
    with pytest.raises(ValueError, match="extra 'cma'"):
        CMAES(Aim, Constant())
