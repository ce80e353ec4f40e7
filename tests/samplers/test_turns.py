from collections import defaultdict

import numpy as np
import pettingzoo
import pytest
import torch

from rlkit import (
    PPO,
    AgentPolicies,
    CategoricalGRUPolicy,
    MLPBaseline,
    MLPPolicy,
    MLPQPolicy,
    RandomPolicy,
    VectorizedSampler,
    evaluate,
    load_snapshot,
    make_env,
    rollout,
    run_experiment,
    train,
    with_action_mask,
)
from rlkit.cli.main import main
from sandbox import opponent_pool
from tests.helpers import FixedBaseline, Recorder, rows_of, small, small_dqn, table
from tests.toy_teams import Script

TICTACTOE = "classic/tictactoe-v3"


def batches(env, policy, batch_size, n, **arguments):
    arguments = {"n_envs": 1, "whole_paths": False, "seed": 0} | arguments
    with VectorizedSampler(env, policy, batch_size, **arguments) as sampler:
        return [path for _ in range(n) for path in sampler.obtain_samples()]


def transitions(paths):
    """For each env and agent: its steps, each with the observation that follows and its ending."""
    found = defaultdict(list)
    for path in paths:
        seen = [*path["observations"].tolist(), path["last_observation"].tolist()]
        for t, reward in enumerate(path["rewards"].tolist()):
            truncated = path["truncated"] and t == len(seen) - 2
            step = seen[t], reward, seen[t + 1], bool(path["terminals"][t]), truncated
            found[path["env_index"], path["agent_id"]].append(step)
    return found


# What `Script` gives, worked out by hand. The first move of "c" also has the 2 from before it.
BY_HAND = {
    "a": [
        ([0, 0], 111, [0, 4], False, False),
        ([0, 4], 4, [0, 6], False, False),
        ([0, 6], 6, [0, 7], True, False),
    ],
    "b": [([1, 1], 0, [1, 2], False, False), ([1, 2], 333, [1, 5], True, False)],
    "c": [([2, 3], 22, [2, 5], False, False), ([2, 5], 55, [2, 7], False, True)],
}


@pytest.mark.parametrize("batch_size", [1, 2, 3, 5, 7, 9])
def test_a_move_gets_all_until_the_agents_next_turn_wherever_batches_cut_the_game(batch_size):
    paths = batches(Script, RandomPolicy(Script), batch_size, 14)
    found = transitions(paths)
    assert {agent for _, agent in found} == set(BY_HAND)
    for agent, steps in BY_HAND.items():
        assert found[0, agent][: 2 * len(steps)] == 2 * steps
    for path in paths:  # an info comes with the observation that follows the move
        assert path["env_infos"]["t"][-1] == path["last_observation"][1]
        assert path["team_timesteps"].tolist() == path["observations"][:, 1].tolist()


def test_a_time_limit_truncates_the_waiting_agents_with_what_they_see_then():
    found = transitions(rollout(Script, RandomPolicy(Script), max_path_length=3))
    assert found == {
        (0, "a"): [([0, 0], 111, [0, 3], False, True)],
        (0, "b"): [([1, 1], 0, [1, 2], False, False), ([1, 2], 3, [1, 3], False, True)],
    }


def test_dqn_values_what_follows_a_time_limit_by_the_waiting_agents_latest_mask():
    env = make_env(TICTACTOE)
    waits, moves = rollout(env, FirstFree(), max_path_length=4)[::-1]
    mask = env.spec.mask_entry().columns
    assert moves["last_observation"][mask].tolist() == [0] * 4 + [1] * 5
    assert waits["last_observation"][mask].tolist() == [0] * 3 + [1] * 6 and waits["truncated"]
    algo = small_dqn(env, MLPQPolicy(env, ()), discount=0.5, n_step=1)
    algo.target.load_state_dict(
        {k: 0 * v + ("bias" in k) for k, v in algo.target.state_dict().items()}
    )
    algo.replay.add_paths([waits, moves])
    steps = {key: torch.as_tensor(column) for key, column in algo.replay.sample(50).items()}
    assert algo.targets(steps).tolist() == [0.5] * 50  # no reward, and every action is worth 1


def test_an_agent_that_is_out_has_terminated_even_if_a_time_limit_comes_before_it_is_told():
    class Env(Script):
        def select(self):
            super().select()
            self.terminations["a"] = self.t >= 2  # its next turn would be at 4

    a, b = rollout(Env, RandomPolicy(Script), max_path_length=3)
    assert a["terminals"][-1] and not a["truncated"] and b["truncated"]


@pytest.mark.parametrize("batch_size", [2, 7])
def test_returns_count_each_reward_once_also_for_an_agent_whose_turn_never_came(
    batch_size, monkeypatch
):
    monkeypatch.setattr("rlkit.samplers.playing.steps_per_piece", lambda _: batch_size)
    sizes = {"n_itr": None, "n_timesteps": 7, "batch_size": batch_size, "n_envs": 1}
    options = {"whole_paths": False, "eval_interval": 1, "eval_opponent": "self"}
    row = rows_of(small(Recorder, Script, eval_episodes=1, **sizes, **options))[-1]
    for prefix in "", "Eval":
        returns = [row[f"{prefix}AverageReturn/{agent}"] for agent in Script.possible_agents]
        assert returns == [121, 333, 77, 7] and row[f"{prefix}AveragePathLength"] == 7
    assert row["TotalEnvSteps"] == 7


def test_returns_are_discounted_by_the_agents_own_turns():
    sizes = {"n_itr": 1, "batch_size": 7, "n_envs": 1}
    (algo := small(Recorder, Script, baseline=FixedBaseline(), discount=0.5, **sizes)).train()
    a, b, _ = (path["returns"].tolist() for path in algo.seen[0]["paths"])
    assert a == [111 + 7 / 2, 4 + 6 / 2, 6] and b == [333 / 2, 333]


class FirstFree:
    def get_actions(self, observations):
        return [int(np.argmax(each["action_mask"])) for each in observations], {}


@pytest.mark.parametrize("name", [TICTACTOE, "classic/connect_four-v3"])
def test_paths_are_those_of_pettingzoos_own_loop(name):
    env = make_env(name)
    paths = batches(env, MLPPolicy(env.spec, (8,)), 5, 30)
    moves = defaultdict(list)
    for path in paths:
        moves[path["agent_id"]] += path["actions"].argmax(1).tolist()
    game, expected, last = pettingzoo.make("aec", name), defaultdict(list), {}
    for _ in range(3):
        game.reset()
        for agent in game.agent_iter():
            observation, reward, terminated, truncated, _ = game.last()
            seen = env.observation_space.flatten(observation).tolist()
            if agent in last:
                expected[agent].append((last.pop(agent), reward, seen, terminated, truncated))
            last |= {} if terminated else {agent: seen}
            game.step(None if terminated else moves[agent].pop(0))
    found = transitions(paths)
    assert len(expected) == 2 and any(step[1] == -1 for s in expected.values() for step in s)
    for agent, steps in expected.items():
        assert found[0, agent][: len(steps)] == steps


@pytest.mark.parametrize("name", ["mpe/simple_spread-v4", "mpe/simple_speaker_listener-v4"])
def test_an_env_gives_the_same_paths_in_turns_as_in_its_parallel_form(name):
    class One:
        def get_actions(self, observations):
            return [1] * len(observations), {}

    agents = make_env(name).agents
    policy = AgentPolicies(dict.fromkeys(agents, One()))
    in_turns = rollout(lambda: pettingzoo.make("aec", name, max_cycles=4), policy, seed=0)
    at_once = rollout(make_env(name, max_cycles=4), policy, seed=0)
    for path, other in zip(in_turns, at_once, strict=True):
        assert path["rewards"].tolist() == other["rewards"].tolist() and path["truncated"]
        assert path["last_observation"].tolist() == other["last_observation"].tolist()


def test_a_mask_in_the_info_is_heeded():
    class Env(Script):
        def select(self):
            super().select()
            self.infos = {agent: {"action_mask": np.eye(2)[self.t % 2]} for agent in self.agents}

    env = with_action_mask(Env)
    for path in batches(env, MLPPolicy(env.spec), 7, 3):
        assert (path["actions"].argmax(1) == path["team_timesteps"] % 2).all()
    waits, _ = rollout(env, MLPPolicy(env.spec), max_path_length=3)
    assert waits["last_observation"].tolist() == [0, 3, 1, 0]  # with the mask of its turn at 0


def test_a_held_move_keeps_the_probability_with_which_it_was_drawn():
    class Changing(Recorder):
        def optimize_policy(self, itr, samples_data):
            steps = {"observations": np.float32([[i, t] for i in range(3) for t in range(7)])}
            tables.append(self.policy.distribution(steps).logits.detach().reshape(3, 7, 2))
            self.policy.set_param_values(np.random.normal(size=len(weights)))
            seen.append(samples_data)

    policy, tables, seen = MLPPolicy(Script, (4,)), [], []
    weights = policy.get_param_values()
    small(Changing, Script, policy, n_itr=2, batch_size=5, n_envs=1, whole_paths=False).train()
    # The first batch draws the moves 0 to 4, and holds back the last, which is one of "a".
    assert len(seen[0]["actions"]) == 4
    data = seen[1]
    for (agent, t), action, found in zip(
        data["observations"].int(), data["actions"].argmax(1), data["old_log_prob"], strict=True
    ):
        assert abs(found - tables[int(t != 4)][agent, t, action]) < 1e-5
    assert 4 in data["team_timesteps"]


def test_a_recurrent_state_moves_only_on_the_agents_own_turns():
    policy = CategoricalGRUPolicy(Script, 4)
    policy.set_param_values(np.random.normal(size=len(policy.get_param_values())))
    own = [p for p in batches(Script, policy, 4, 6, n_envs=2) if p["agent_id"] == "a"]
    own = [path for path in own if path["env_index"] == 1]
    acted = np.concatenate([path["agent_infos"]["prob"] for path in own])[:3]
    keys = ("observations", "actions", "timesteps")
    whole = {key: np.concatenate([path[key] for path in own])[:3] for key in keys}
    assert acted == pytest.approx(policy.distribution(whole).probs.detach().numpy(), abs=1e-5)


def test_dqn_stores_each_move_with_the_agents_next_observation():
    algo = small_dqn(Script, batch_size=2, n_envs=1, warmup_steps=4, n_itr=4)
    algo.train()
    drawn = algo.replay.sample(200)
    columns = (drawn[key].tolist() for key in ("observations", "rewards", "next_observations"))
    expected = {str([float(x) for x in (*s[0], s[1], *s[2])]) for v in BY_HAND.values() for s in v}
    assert {str([*a, r, *b]) for a, r, b in zip(*columns, strict=True)} == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moves": (("a", {}, ("a",)), ("b", {"a": 1}, ()))}, "a was paid, but is not among"),
        ({"moves": (("x", {}, ()),)}, "'x' is not among the possible_agents"),
        ({"observe": lambda self, agent: None}, "a got no observation"),
        ({"step": lambda self, action: self.terminations.update(a=True)}, "did not remove it"),
    ],
)
def test_a_game_that_breaks_the_rules_of_turns_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        rollout(type("Env", (Script,), change), RandomPolicy(Script))


# Evaluation


def test_a_policy_plays_its_opponent_in_both_seats():
    # Both fill the squares in order, so the first player gets the diagonal 2, 4, 6.
    games = evaluate(FirstFree(), TICTACTOE, 5, opponent=FirstFree())
    assert games["seats"].tolist() == [0, 0, 0, 1, 1] and games["lengths"].tolist() == [7] * 5
    assert games["returns"].tolist() == [1, 1, 1, -1, -1] and not games["draws"].any()
    assert games["wins"].tolist() == (~games["losses"]).tolist() == [True] * 3 + [False] * 2
    assert "wins" not in evaluate(FirstFree(), TICTACTOE, 1, opponent="self")


def test_the_default_opponent_plays_at_random():
    # Of all random games, the first player wins 737 in 1260, and 160 are drawn.
    games = evaluate(RandomPolicy(TICTACTOE), TICTACTOE, 1000, seed=0)
    first = games["seats"] == 0
    assert games["wins"][first].mean() == pytest.approx(737 / 1260, abs=0.07)
    assert games["losses"][~first].mean() == pytest.approx(737 / 1260, abs=0.07)
    assert games["draws"].mean() == pytest.approx(160 / 1260, abs=0.035)


def test_an_algorithm_that_is_given_an_opponent_evaluates():
    (row,) = rows_of(small(env=Script, n_itr=1, eval_opponent="random", eval_episodes=4))
    assert (row["EvalWinRate"], row["EvalAverageReturn"]) == (1 / 4, (121 + 333 + 77 + 7) / 4)


def test_an_opponent_that_cannot_play_is_refused():
    with pytest.raises(ValueError, match="an env with several agents"):
        evaluate(FirstFree(), "CartPole-v1", opponent="random")
    with pytest.raises(ValueError, match="the opponent was built for"):
        evaluate(FirstFree(), TICTACTOE, opponent=RandomPolicy(Script))
    with pytest.raises(ValueError, match="a policy, 'random' or 'self', not 'best'"):
        small(env=TICTACTOE, eval_opponent="best")


def test_self_play_beats_random_play_and_the_command_gives_the_rates(capsys):
    sizes = {"n_itr": 6, "batch_size": 1024, "minibatch_size": 128, "n_envs": 8, "n_parallel": 1}
    run = train("ppo", TICTACTOE, seed=0, eval_interval=6, eval_episodes=100, **sizes)
    row = dict(zip(table(run)[0], map(float, table(run)[-1]), strict=True))
    assert row["AverageReturn"] == 0 and row["EvalWinRate"] > 0.6
    assert row["EvalWinRate"] + row["EvalDrawRate"] + row["EvalLossRate"] == pytest.approx(1)
    by_seat = [row[f"EvalAverageReturn/player_{n}"] for n in (1, 2)]
    best = load_snapshot(run / "best.pt")["eval_return"]
    assert best == pytest.approx(row["EvalWinRate"] - row["EvalLossRate"]) == np.mean(by_seat)
    capsys.readouterr()
    main(["eval", str(run), "--opponent", str(run / "best.pt"), "--episodes", "20"])
    snapshot = load_snapshot(run)
    games = evaluate(snapshot["policy"], snapshot["env"], 20, seed=0, opponent=snapshot["policy"])
    assert f"as player_2: wins {games['wins'][10:].mean():.1%}, draws" in capsys.readouterr().out


# Workers and resumes


def self_play(variant):
    env = make_env(TICTACTOE)
    options = {"n_itr": variant["n_itr"], "eval_interval": 2, "eval_episodes": 4, "n_envs": 3}
    if variant["algo"] == "dqn":
        apart = AgentPolicies({agent: MLPQPolicy(env, (8,)) for agent in env.agents})
        small_dqn(env, apart, **options).train()
    elif variant["algo"] == "pool":
        opponent_pool.build(batch_size=30, pool_interval=1, pool_size=3, **options).train()
    else:
        networks = CategoricalGRUPolicy(env, 4), MLPBaseline(env, (8,))
        small(PPO, env, *networks, batch_size=15, whole_paths=False, **options).train()


@pytest.mark.parametrize(("algo", "n_parallel"), [("ppo", 2), ("dqn", 1), ("pool", 1)])
def test_a_run_that_is_resumed_in_mid_game_and_on_workers_is_the_same(algo, n_parallel, tmp_path):
    whole = run_experiment(self_play, {"algo": algo, "n_itr": 5}, seed=1)
    options = {"seed": 1, "log_dir": tmp_path / "cut", "resume": True}
    run_experiment(self_play, {"algo": algo, "n_itr": 2}, **options)
    cut = run_experiment(self_play, {"algo": algo, "n_itr": 5}, n_parallel=n_parallel, **options)
    assert table(cut) == table(whole)


def test_the_pool_launcher_learns_from_its_own_moves_against_earlier_weights():
    algo = opponent_pool.build(n_itr=2, batch_size=60, n_envs=2, pool_interval=9, self_play=0)
    first = algo.policy.get_param_values()
    algo.train()
    with algo.sampler:
        paths = algo.obtain_samples(1)
    opponent = algo.opponent.requires_grad_().get_param_values()
    assert (opponent == first).all() and (algo.policy.get_param_values() != first).any()
    seats = [path["agent_id"] for path in paths]
    assert seats == sorted(seats) and len(set(seats)) == 2
