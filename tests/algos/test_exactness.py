"""Every algorithm but A3C gives one CSV, on any number of workers and across a resume."""

from functools import partial

import pytest
from gymnasium.wrappers import FrameStackObservation

from rlkit import (
    A2C,
    ACKTR,
    CEM,
    CMAES,
    MAMLPPO,
    MAMLTRPO,
    MAMLVPG,
    MBMPO,
    PPO,
    SAC,
    TD3,
    TNPG,
    TRPO,
    VPG,
    AgentPolicies,
    CategoricalConvPolicy,
    CategoricalLSTMPolicy,
    ConvQPolicy,
    GaussianGRUPolicy,
    ImitationLoss,
    MirrorLoss,
    MLPBaseline,
    MLPPolicy,
    MLPQPolicy,
    SharedBaseline,
    collect_demonstrations,
    load_policy,
    make_env,
    make_multitask_env,
    run_experiment,
)
from tests.helpers import (
    assert_same,
    small,
    small_continuous,
    small_dqn,
    small_maml,
    small_model_based,
    table,
)
from tests.toy_envs import Catch, Masked, Walk
from tests.toy_goals import Line
from tests.toy_teams import Signals

CUT = {"whole_paths": False, "n_itr": 5}
META = {"n_itr": 5, "eval_interval": 2, "eval_episodes": 2}


def with_critic(algo, **arguments):
    return small(algo, baseline=MLPBaseline(Walk, (8,)), **CUT | arguments)


def shared(algo, policy_class, env, **arguments):
    policy = policy_class(env)
    return small(algo, env, policy, SharedBaseline(policy), batch_size=33, **CUT | arguments)


def extra_losses():
    paths = collect_demonstrations(Walk, MLPPolicy(Walk), 4, max_path_length=9)
    return [ImitationLoss(paths, (1, 0), minibatch_size=8), MirrorLoss([1, 0], [1, 0])]


def dqn_with_all_options():
    env = make_env(lambda: FrameStackObservation(Catch(), 2))
    policy = ConvQPolicy(env, (2,), (3,), (2,), hidden_sizes=(8,), dueling=True)
    return small_dqn(env, policy, n_itr=5, double=True, n_step=3, prioritized=True, eval_interval=2)


def independent_dqns():
    policies = {agent: MLPQPolicy(Signals, (8,), normalize_obs=True) for agent in "ab"}
    return small_dqn(Signals, AgentPolicies(policies), n_itr=5, n_step=2)


def two_walks():
    return make_multitask_env({"near": Walk, "far": make_env(Walk, offset=3.0)})


def search(algo, policy, **arguments):
    return algo(Walk, policy, population_size=4, max_path_length=9, **META | arguments)


BUILDERS = {
    "VPG": partial(small, VPG, **CUT),
    "TRPO": partial(small, TRPO, **CUT),
    "TRPO, prefits": partial(with_critic, TRPO, baseline_prefits=2),
    "TNPG": partial(small, TNPG, **CUT),
    "PPO": partial(with_critic, PPO, minibatch_size=16, n_epochs=2, learning_rate=(1e-2, 0)),
    "PPO, desired KL": partial(with_critic, PPO, desired_kl=(1e-4, 1e-5), learning_rate=(1e-2, 0)),
    "A2C": partial(with_critic, A2C, updates_per_itr=3),
    "ACKTR": partial(with_critic, ACKTR, updates_per_itr=3, inverse_interval=4),
    "ACKTR, shared, conv": partial(shared, ACKTR, CategoricalConvPolicy, Catch, updates_per_itr=2),
    "TRPO, GRU": lambda: small(policy=GaussianGRUPolicy(Walk, 5, normalize_obs=True), **CUT),
    "PPO, shared, LSTM, masks": partial(shared, PPO, CategoricalLSTMPolicy, Masked, n_epochs=2),
    "PPO, extra losses": lambda: with_critic(PPO, n_epochs=2, extra_losses=extra_losses()),
    "DQN": partial(small_dqn, n_itr=5, learning_rate=(1e-2, 1e-3)),
    "DQN, all options, frames": dqn_with_all_options,
    "DQN, a network for each agent": independent_dqns,
    "SAC, hindsight": partial(small_continuous, SAC, Line, n_itr=5, her=True, n_step=2),
    "TD3": partial(small_continuous, TD3, n_itr=5, prioritized=True, learning_rate=(1e-2, 1e-3)),
    "PPO, a team": lambda: small(PPO, "mpe/simple_spread-v4", n_epochs=2, **CUT),
    "MAMLTRPO": partial(small_maml, MAMLTRPO, optimizer_args={"subsample_factor": 0.5}, **META),
    "MAMLVPG": partial(small_maml, MAMLVPG, num_grad_updates=2, **META),
    "METRPO": partial(small_model_based, horizon=4, start_from_data=True, batch_size=14, **CUT),
    "MBMPO": partial(small_model_based, MBMPO, **META),
    "MAMLPPO": partial(small_maml, MAMLPPO, **META),
    "PPO, tasks": lambda: small(PPO, two_walks(), n_epochs=2, **CUT | META),
    "SAC, tasks": lambda: small_continuous(SAC, two_walks(), n_itr=5),
    "CEM, GRU": lambda: search(CEM, GaussianGRUPolicy(Walk, 2), deterministic=False, n_envs=8),
    "CMAES": lambda: search(CMAES, MLPPolicy(Walk, (), normalize_obs=True), paths_per_member=2),
}


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", BUILDERS)
def test_neither_workers_nor_a_resume_change_a_digit(name):
    def run(log_dir, n_parallel, kill_at=None):
        def kill(algo, itr, row):
            if itr == kill_at:
                raise Killed

        settings = {"seed": 3, "n_parallel": n_parallel, "snapshot_gap": 2, "resume": True}
        return run_experiment(lambda v: BUILDERS[name]().train([kill]), log_dir=log_dir, **settings)

    with pytest.raises(Killed):
        run("parts", 3, kill_at=4)
    assert table(run("parts", 2)) == table(run("whole", 1)) and len(table("whole")) == 6
    assert_same(load_policy("parts").state_dict(), load_policy("whole").state_dict())
