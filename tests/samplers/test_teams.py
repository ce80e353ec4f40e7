import numpy as np
import pytest
from gymnasium import spaces

from rlkit import (
    PPO,
    TRPO,
    AgentPolicies,
    CategoricalGRUPolicy,
    MLPBaseline,
    MLPPolicy,
    MLPQPolicy,
    RandomPolicy,
    VectorizedSampler,
    evaluate,
    load_policy,
    load_snapshot,
    make_env,
    normalize,
    rollout,
    run_experiment,
    with_action_mask,
)
from rlkit.data.teams import split_by_agent
from tests.helpers import (
    FixedBaseline,
    Recorder,
    assert_same,
    count_calls,
    rows_of,
    sample,
    small,
    small_dqn,
)
from tests.toy_envs import Scripted
from tests.toy_teams import Shifts, Signals


def test_each_agent_has_a_path_for_just_the_steps_that_it_took():
    early, steady, late = paths = rollout(Shifts, RandomPolicy(Shifts))
    assert [path["agent_id"] for path in paths] == ["early", "steady", "late"]
    assert early["observations"].tolist() == [[0, 0], [0, 1]]
    assert early["last_observation"].tolist() == [0, 2]
    assert early["terminals"].tolist() == [False, True] and not early["truncated"]
    assert steady["rewards"].tolist() == [2] * 4
    assert steady["truncated"] and not steady["terminals"].any()
    assert late["timesteps"].tolist() == [0, 1, 2] and late["team_timesteps"].tolist() == [1, 2, 3]
    assert late["env_infos"]["t"].tolist() == [2, 3, 4]
    assert late["last_observation"].tolist() == [2, 4]


def test_the_calls_that_split_a_batch_by_agent_do_not_grow_with_its_paths(monkeypatch):
    counts = []

    def counted(*given):
        counts.append(count_calls(lambda: split_by_agent(*given)))
        return split_by_agent(*given)

    monkeypatch.setattr("rlkit.samplers.vectorized.split_by_agent", counted)
    assert [len(sample(Shifts, 1, call={"n_paths": n})) for n in (4, 64)] == [12, 192]
    assert counts[1] <= counts[0]


def test_an_agent_that_left_is_not_bootstrapped_and_one_that_was_cut_is():
    sizes = {"n_itr": 1, "batch_size": 3, "n_envs": 1, "whole_paths": False}
    algo = small(Recorder, Shifts, baseline=FixedBaseline(), discount=0.5, **sizes)
    algo.train()
    returns = [path["returns"].tolist() for path in algo.seen[0]["paths"]]
    assert returns == [[1.5, 1], [5, 6, 8], [8, 10]]  # V is 12 for "steady" and 14 for "late"


@pytest.mark.parametrize(("metric", "team"), [(None, 19 / 3), ("sum", 19), (lambda r: r[2], 9)])
def test_returns_are_logged_by_agent_and_for_the_team_across_batches(metric, team):
    sizes = {"n_itr": 2, "batch_size": 3, "n_envs": 1, "whole_paths": False, "eval_interval": 2}
    first, row = rows_of(small(Recorder, Shifts, reward_metric=metric, log_infos=["t"], **sizes))
    assert np.isnan(first["AverageReturn"])
    assert row["AverageReturn"] == team == pytest.approx(row["EvalAverageReturn"])
    assert [row[f"AverageReturn/{agent}"] for agent in Shifts.possible_agents] == [2, 8, 9]
    assert (row["TotalEnvSteps"], row["NumTrajs"], row["AveragePathLength"]) == (6, 1, 4)
    assert row["tAverage"] == 3 + 10 + 9


def test_a_vector_reward_is_reduced_by_the_metric_and_refused_without():
    env = lambda: Scripted({step: {"reward": np.array([step, 10])} for step in (1, 2, 3)})  # noqa: E731
    (path,) = sample(make_env(env, reward_metric=lambda vector: vector @ [1, 0.5]), 3)
    assert path["rewards"].tolist() == [6, 7, 8]
    assert path["env_infos"]["reward_vector"].tolist() == [[1, 10], [2, 10], [3, 10]]
    assert rows_of(small(Recorder, env, reward_metric="min"))[0]["AverageReturn"] == 6
    with pytest.raises(ValueError, match="a vector needs a reward_metric"):
        sample(env, 3)
    with pytest.raises(ValueError, match="reward_metric must return one number"):
        sample(make_env(env, reward_metric=np.abs), 3)


def test_a_recurrent_policy_keeps_a_state_for_each_agent_across_cuts():
    policy = CategoricalGRUPolicy(Shifts, 4)
    policy.set_param_values(np.random.normal(size=len(policy.get_param_values())))
    with VectorizedSampler(Shifts, policy, 3, n_envs=1, whole_paths=False) as sampler:
        paths = sampler.obtain_samples() + sampler.obtain_samples()
    first, second = (path for path in paths[:5] if path["agent_id"] == "late")
    keys = ("observations", "actions", "timesteps")
    whole = {key: np.concatenate([first[key], second[key]]) for key in keys}
    acted = np.concatenate([first["agent_infos"]["prob"], second["agent_infos"]["prob"]])
    assert acted == pytest.approx(policy.distribution(whole).probs.detach().numpy(), abs=1e-5)


class Always:
    def __init__(self, action):
        self.action = action

    def get_actions(self, observations):
        return [self.action] * len(observations), {}


def test_each_agent_may_have_a_policy_of_any_kind():
    paper_and_rock = AgentPolicies({"player_1": Always(0), "player_0": Always(1)})
    result = evaluate(paper_and_rock, "classic/rps-v2", 2)
    assert result["agent_returns"].tolist() == [[15, -15]] * 2 and not result["returns"].any()
    actions, _ = paper_and_rock.get_actions({"player_0": 3, "player_1": 3})
    assert actions == {"player_0": 1, "player_1": 0}
    with pytest.raises(ValueError, match=r"but the env's are \['a', 'b'\]"):
        evaluate(paper_and_rock, Signals)


def test_an_id_a_function_and_an_instance_give_the_same_paths():
    from mpe2 import simple_tag_v4

    by_id = sample("mpe/simple_tag-v4", 1, seed=1)
    assert_same(sample(simple_tag_v4.parallel_env, 1, seed=1), by_id)
    assert_same(sample(Signals(True), 9, seed=1), sample(lambda: Signals(True), 9, seed=1))
    assert by_id[-1]["observations"][:, 14:].tolist() == [[0, 0]] * 25  # the prey sees 14 numbers


def test_normalize_maps_each_agents_actions():
    class Levers(Shifts):
        def action_space(self, agent):
            return spaces.Box(0, 10, (1,))

        def step(self, actions):
            observations, _, *rest = super().step(actions)
            return observations, actions, *rest

    assert {r for path in rollout(normalize(Levers), Always([0.5])) for r in path["rewards"]} == {
        7.5
    }


def test_a_misspelt_id_is_refused():
    with pytest.raises(ValueError, match="cannot make mpe/simple_sprad-v4"):
        make_env("mpe/simple_sprad-v4")


def test_a_truncated_agent_needs_a_last_observation_to_bootstrap_from():
    class Silent(Shifts):
        def observe(self, agents):
            return super().observe(self.agents)

    with pytest.raises(ValueError, match="steady got no observation"):
        sample(Silent, 1)


def hit_rate(policy, env):
    paths = sample(env, 300, policy, call={"deterministic": True})
    return np.concatenate([path["rewards"] for path in paths]).mean()


@pytest.mark.parametrize("algo", [TRPO, PPO])
def test_a_shared_policy_learns(algo):
    policy, sizes = MLPPolicy(Signals), {"n_itr": 8, "batch_size": 150, "discount": 0.0}
    own = {"learning_rate": 1e-2, "n_epochs": 2} if algo is PPO else {}
    small(algo, Signals, policy, MLPBaseline(Signals, (8,)), **sizes, **own).train()
    assert hit_rate(policy, Signals) == 1


def test_independent_dqns_learn_what_a_shared_one_cannot_and_load_without_trust():
    env = make_env(Signals, shifted=True)
    settings = {"n_itr": 30, "updates_per_step": 0.3, "minibatch_size": 32, "epsilon": 1.0}
    settings |= {"learning_rate": 0.02, "discount": 0.0, "replay_capacity": 1000}

    def experiment(variant):
        apart = AgentPolicies({agent: MLPQPolicy(env, (16,)) for agent in env.agents})
        small_dqn(env, apart, **settings).train()

    assert hit_rate(load_policy(run_experiment(experiment, seed=0, snapshot_gap=99)), env) == 1
    (shared := small_dqn(env, **settings)).train()
    assert 0.4 < hit_rate(shared.policy, env) < 0.7


def test_a_snapshot_holds_a_pettingzoo_id_without_code():
    env = make_env("classic/rps-v2", max_cycles=5, reward_metric="max")
    snapshot = load_snapshot(run_experiment(lambda v: small(TRPO, env, n_itr=1).train()))
    result = evaluate(snapshot["policy"], snapshot["env"], deterministic=False)
    assert set(result["lengths"]) == {5}
    assert_same(result["returns"], result["agent_returns"].max(1))


class Bench(Shifts):
    """Agent "a" plays every episode, "b" every other one, and "c" never. A step costs 1."""

    possible_agents = ("a", "b", "c")
    n_episodes = 0

    def reset(self, seed=None, options=None):
        self.t, self.n_episodes = 0, self.n_episodes + 1
        self.agents = ["a", "b"][: 1 + self.n_episodes % 2]
        return self.observe(self.agents), {}

    def step(self, actions):
        self.t += 1
        return self.observe(actions), dict.fromkeys(actions, -1), {}, self.t == 4, {}


@pytest.mark.parametrize("metric", ["mean", "max", "min", np.mean, lambda returns: returns[0]])
def test_an_agent_counts_only_in_the_episodes_that_it_plays(metric):
    sizes = {"n_itr": 1, "batch_size": 16, "n_envs": 1, "eval_interval": 1, "eval_episodes": 20}
    (row,) = rows_of(small(Recorder, Bench, reward_metric=metric, **sizes))
    for prefix in ("", "Eval"):
        names = ("AverageReturn", "MaxReturn", "AverageReturn/a", "AverageReturn/b")
        assert [row[prefix + name] for name in names] == [-4] * 4
        assert np.isnan(row[f"{prefix}AverageReturn/c"])


def test_a_metric_that_needs_an_absent_agent_is_refused():
    env = make_env(Bench, reward_metric=lambda returns: returns[0] + returns[2])
    with pytest.raises(ValueError, match="some agents took no part"):
        evaluate(RandomPolicy(env.spec), env, 1)


class Careless(Shifts):
    """It lists and shows "a" after its end on step 2. All end on step 5."""

    possible_agents = agents = ("a", "b")
    max_cycles, late_reward = 9, 0

    def reset(self, seed=None, options=None):
        self.t = 0
        return self.observe("ab") | {"common": None}, {}

    def observe(self, agents):
        return {agent: np.float32([0, self.t]) for agent in agents}

    def step(self, actions):
        self.t += 1
        rewards = {"a": self.late_reward} | dict.fromkeys(actions, 1)
        return self.observe("ab"), rewards, {"a": self.t >= 2, "__all__": self.t == 5}, {}, None


@pytest.mark.parametrize(
    "listing",
    [{}, {"agents": None}, {"possible_agents": ["a", "b", "a"]}, {"possible_agents": {"b", "a"}}],
)
def test_careless_lists_of_agents_give_true_paths(listing):
    env = type("Env", (Careless,), listing)
    paths = rollout(env, RandomPolicy(env))
    assert [(path["agent_id"], len(path["rewards"])) for path in paths] == [("a", 2), ("b", 5)]
    assert all(path["terminals"][-1] for path in paths)


class PaysLate(Careless):
    """ "a" gets 1 for each of its two steps, and then 3 at each of the three steps without it."""

    late_reward = 3


def test_a_reward_for_an_agent_that_has_left_goes_to_its_last_step():
    a, b = rollout(PaysLate, RandomPolicy(PaysLate))
    assert a["rewards"].tolist() == [1, 10] and b["rewards"].tolist() == [1] * 5


@pytest.mark.parametrize("steps_per_piece", [1, 3, 1024])
def test_an_evaluation_counts_such_a_reward_however_it_is_cut(steps_per_piece, monkeypatch):
    monkeypatch.setattr("rlkit.samplers.playing.steps_per_piece", lambda _: steps_per_piece)
    (row,) = rows_of(small(env=PaysLate, n_itr=1, discount=0.5, eval_interval=1, eval_episodes=1))
    for prefix in "", "Eval":
        assert (row[f"{prefix}AverageReturn/a"], row[f"{prefix}AverageReturn"]) == (11, 8)
        assert row[f"{prefix}AverageDiscountedReturn"] == (1 + 10 / 2 + 31 / 16) / 2


def test_such_a_reward_is_refused_if_an_earlier_batch_had_the_last_step():
    with VectorizedSampler(PaysLate, RandomPolicy(PaysLate), 2, whole_paths=False) as sampler:
        sampler.obtain_samples()
        with pytest.raises(ValueError, match=r"a got a reward after it had left.*whole_paths=True"):
            sampler.obtain_samples()


def test_a_reward_for_an_agent_that_has_not_yet_joined_goes_to_its_first_step():
    class PaysEarly(Shifts):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, {"late": 100} | {a: rewards[a] for a in actions}, *rest

    plain, paid = (rollout(env, RandomPolicy(env))[-1] for env in (Shifts, PaysEarly))
    assert (paid["rewards"] - plain["rewards"]).tolist() == [100, 0, 0]


def test_a_reward_for_an_agent_that_never_joins_is_refused():
    class PaysAGhost(Shifts):
        possible_agents = (*Shifts.possible_agents, "ghost")

        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, rewards | {"ghost": 1}, *rest

    with pytest.raises(ValueError, match="ghost was paid, but took no step"):
        rollout(PaysAGhost, RandomPolicy(PaysAGhost))


def test_an_unknown_agent_is_refused():
    policy = RandomPolicy(Careless)
    with pytest.raises(ValueError, match="reset of env 0: 'x' is not among the possible_agents"):
        rollout(type("Env", (Careless,), {"agents": ["a", "x"]}), policy)


@pytest.mark.parametrize("gone", [{"observation": None}, {"action_mask": []}])
def test_an_agent_that_has_terminated_needs_neither_an_observation_nor_a_mask(gone):
    class Env(Shifts):
        def step(self, actions):
            observations, *outcome, _ = super().step(actions)
            infos = {agent: {"action_mask": [1, 1]} for agent in observations}
            if self.t == 2:
                observations["early"] = gone.get("observation", observations["early"])
                infos["early"] |= gone
            return observations, *outcome, infos

    env = with_action_mask(Env)
    assert [len(path["rewards"]) for path in rollout(env, RandomPolicy(env))] == [2, 4, 3]


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize(("a_leaves", "rate"), [(2, 1), (5, 0)])
def test_a_teams_success_is_that_of_its_last_step_in_any_order_of_agents(order, a_leaves, rate):
    class Env(Careless):
        possible_agents = tuple(order)

        def step(self, actions):
            observations, rewards, ended, *_ = super().step(actions)
            infos = {agent: {"is_success": agent == "b" and self.t == 5} for agent in actions}
            return observations, rewards, ended | {"a": self.t >= a_leaves}, {}, infos

    (row,) = rows_of(small(Recorder, Env, n_itr=1))
    assert row["SuccessRate"] == rate


def test_a_resume_compares_no_attribute_of_a_team_that_stored_runs_lack():
    stored = "agents max_path_length agent_spec render_mode observation_space action_space"
    assert set(make_env(Signals).inspection.description["built"]["Team"]) == set(stored.split())
