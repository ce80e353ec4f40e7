"""The workloads of the part `others`, and how each library sets them up.

Every library reads its sizes from the one table, `WORKLOADS`. None of them is a default of rlkit's.
"""

from functools import partial
from itertools import count
from typing import NamedTuple

from benchmarks.workloads.core import FOR_EVER, MODULES, rlkit_train, sb3_train

WARMUP, CAPACITY = 400, 20_000
EPSILON, NOISE, TARGET_INTERVAL, N_EPOCHS = 0.1, 0.1, 300, 4
# Filters, their sizes and their strides. SBX has only the first stack, which is DQN's.
LARGE_CONVS, SMALL_CONVS = ((32, 64, 64), (8, 4, 3), (4, 2, 1)), ((12, 24), (3, 3), (1, 1))


class Workload(NamedTuple):
    algo: str
    env: str
    peers: tuple[str, ...]
    hidden: tuple[int, ...]
    n_envs: int = 1
    batch: int = 0  # env steps between two rounds of updates
    updates: int = 1  # in a round, for DQN and TD3
    minibatch: int = 0
    batches: int = 1  # in an iteration, after which rlkit writes a row and a snapshot
    convs: tuple[tuple[int, ...], ...] = ()
    replay: str = "uniform"


ALL, IN_TORCH = ("sb3", "sbx", "tianshou"), ("sb3", "tianshou")
_DQN = Workload("dqn", "Acrobot-v1", ALL, (96, 96), 8, 32, 8, 48, 64)
_TD3 = Workload("td3", "Hopper-v5", ALL, (160, 120), 2, 16, 16, 100, 64)
_PIXELS = {"env": "Catch64-v0", "hidden": (192,), "convs": LARGE_CONVS}
WORKLOADS = {
    "dqn": _DQN,
    "dqn-single": _DQN._replace(n_envs=1, batch=4, updates=1, batches=512),
    "dqn-prioritized": _DQN._replace(peers=("tianshou",), replay="prioritized"),
    # SBX has this too, but is so far behind the others that its turns take minutes.
    "dqn-conv": _DQN._replace(**_PIXELS, peers=IN_TORCH, batches=16),
    "dqn-conv-small": _DQN._replace(
        env="Catch12-v0", peers=IN_TORCH, hidden=(96,), convs=SMALL_CONVS, batches=32
    ),
    "td3": _TD3,
    "td3-single": _TD3._replace(n_envs=1, batch=1, updates=1, batches=1024),
    "td3-hindsight": _TD3._replace(env="Reach-v0", replay="hindsight"),
    "a2c": Workload("a2c", "Acrobot-v1", IN_TORCH, (96, 96), 8, 40, batches=50),
    "ppo-lstm": Workload("ppo-lstm", "Pendulum-v1", ("sb3",), (48,), 8, 1024, minibatch=128),
    "ppo-conv": Workload("ppo", peers=ALL, n_envs=8, batch=512, minibatch=128, **_PIXELS),
    "evaluate": Workload("evaluate", "Pendulum-v1", ALL, (160, 120), n_envs=12),
    "get_action": Workload("get_action", "Hopper-v5", ALL, (160, 120)),
    # No peer has these two. `--checkout` gives them something to stand beside.
    "maml": Workload("maml", "rlkit/PointEnvRandGoal-v0", (), (80, 80)),
    "me-trpo": Workload("me-trpo", "Pendulum-v1", (), (48, 48), batch=600),
}
WITHOUT_TRAINING = "evaluate", "get_action"


def repeat_for_ever(work, evaluate, get_action, tick):
    """Call the one that is named. `evaluate` plays `n_envs` episodes, and gives their steps."""
    import gymnasium

    observation, steps = gymnasium.make(work.env).reset(seed=0)[0], 0
    while True:
        if work.algo == "evaluate":
            steps += int(evaluate())
        else:
            steps += len([get_action(observation) for _ in range(200)])
        tick(steps, [])


def torch_convs(work, space):
    """The convolutions and the layer after them, for a peer that takes a torch module."""
    import torch
    from torch import nn

    layers, channels = [], space.shape[0]
    for filters, size, stride in zip(*work.convs, strict=True):
        layers += [nn.Conv2d(channels, filters, size, stride), nn.ReLU()]
        channels = filters
    n_features = nn.Sequential(*layers)(torch.zeros(1, *space.shape)).numel()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(n_features, *work.hidden), nn.ReLU())


# rlkit


def rlkit_algorithm(work):
    import rlkit

    env, hidden = rlkit.make_env(work.env), work.hidden
    convs = dict(
        zip(("conv_filters", "conv_filter_sizes", "conv_strides"), work.convs, strict=False)
    )
    shared = {"n_timesteps": FOR_EVER, "batch_size": work.batch, "n_envs": work.n_envs}
    if work.algo in ("dqn", "td3"):
        shared |= {"updates_per_step": work.updates / work.batch, "minibatch_size": work.minibatch}
        shared |= {"batches_per_itr": work.batches, "warmup_steps": WARMUP}
        shared |= {"replay_capacity": CAPACITY, "her": work.replay == "hindsight"}
        shared["prioritized"] = work.replay == "prioritized"
    if work.algo == "dqn":
        kind = rlkit.ConvQPolicy if convs else rlkit.MLPQPolicy
        policy = kind(env, hidden_sizes=hidden, **convs)
        return rlkit.DQN(env, policy, epsilon=EPSILON, target_interval=TARGET_INTERVAL, **shared)
    if work.algo == "td3":
        kinds = rlkit.DeterministicMLPPolicy, rlkit.ContinuousMLPQFunction
        return rlkit.TD3(env, *(k(env, hidden) for k in kinds), exploration_noise=NOISE, **shared)
    if work.algo == "a2c":
        parts = rlkit.MLPPolicy(env, hidden), rlkit.MLPBaseline(env, hidden, normalize_obs=False)
        return rlkit.A2C(env, *parts, updates_per_itr=work.batches, **shared)
    if work.algo in ("ppo", "ppo-lstm"):
        if convs:
            kinds = rlkit.ConvPolicy, rlkit.ConvBaseline
            policy, baseline = (kind(env, hidden_sizes=hidden, **convs) for kind in kinds)
        else:
            policy = rlkit.GaussianLSTMPolicy(env, *hidden, state_include_action=False)
            baseline = rlkit.SharedBaseline(policy)
        shared |= {"n_epochs": N_EPOCHS, "minibatch_size": work.minibatch, "whole_paths": False}
        return rlkit.PPO(env, policy, baseline, recompute_advantages=False, **shared)
    parts = env, rlkit.GaussianMLPPolicy(env, hidden), rlkit.LinearFeatureBaseline(env)
    if work.algo == "maml":
        return rlkit.MAMLTRPO(*parts, meta_batch_size=12, paths_per_task=8, n_timesteps=FOR_EVER)
    # Neither the models' epochs nor the policy's steps stop early, so that the work is fixed.
    dynamics = rlkit.DynamicsEnsemble(env, 4, (96, 96), max_epochs=3, patience=3)
    sizes = {"policy_steps": 6, "validation_interval": 3, "imagined_batch_size": 6000}
    return rlkit.METRPO(*parts, dynamics, batch_size=work.batch, n_timesteps=FOR_EVER, **sizes)


def rlkit_play(work, tick):
    import rlkit

    env = rlkit.make_env(work.env)
    policy = rlkit.DeterministicMLPPolicy(env, work.hidden)
    repeat_for_ever(
        work,
        lambda: rlkit.evaluate(policy, env, work.n_envs)["lengths"].sum(),
        lambda observation: policy.get_action(observation, deterministic=True),
        tick,
    )


# Stable-Baselines3, and SBX, which has the same interface


def sb3_model(work, library):
    import numpy as np
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.noise import NormalActionNoise

    module, envs = __import__(library), make_vec_env(work.env, work.n_envs, 0)
    kind, network = "MlpPolicy", {"net_arch": list(work.hidden)}
    if work.convs:
        kind, network = "CnnPolicy", sb3_conv_arguments(work, library)
    shared, n_steps = (
        {"seed": 0, "device": "cpu", "policy_kwargs": network},
        work.batch // work.n_envs,
    )
    if work.algo in WITHOUT_TRAINING:
        return module.TD3(kind, envs, buffer_size=CAPACITY, **shared)
    if work.algo == "a2c":
        return module.A2C(kind, envs, n_steps=n_steps, **shared)
    if work.algo in ("ppo", "ppo-lstm"):
        shared |= {"n_steps": n_steps, "batch_size": work.minibatch, "n_epochs": N_EPOCHS}
        if work.algo == "ppo":
            network["share_features_extractor"] = False  # SBX cannot share it
            return module.PPO(kind, envs, **shared)
        from sb3_contrib import RecurrentPPO

        network.update(net_arch=[], lstm_hidden_size=work.hidden[0])
        network.update(shared_lstm=True, enable_critic_lstm=False)
        return RecurrentPPO("MlpLstmPolicy", envs, **shared)
    shared |= {"train_freq": n_steps, "gradient_steps": work.updates, "batch_size": work.minibatch}
    shared |= {"learning_starts": WARMUP, "buffer_size": CAPACITY}
    if work.algo == "dqn":
        shared |= {"exploration_initial_eps": EPSILON, "exploration_final_eps": EPSILON}
        interval = TARGET_INTERVAL * work.batch // work.updates  # in env steps
        return module.DQN(kind, envs, target_update_interval=interval, **shared)
    if work.replay == "hindsight":
        kind, shared["replay_buffer_class"] = "MultiInputPolicy", HerReplayBuffer
    zeros = np.zeros(envs.action_space.shape)
    return module.TD3(kind, envs, action_noise=NormalActionNoise(zeros, zeros + NOISE), **shared)


def sb3_conv_arguments(work, library):
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Convs(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, *work.hidden)
            self.layers = torch_convs(work, space)

        def forward(self, pixels):
            return self.layers(pixels)

    if library != "sbx":
        return {"net_arch": [], "features_extractor_class": Convs}
    if work.algo == "dqn":
        return {"net_arch": list(work.hidden)}
    return {"net_arch": [], "features_extractor_kwargs": {"features_dim": work.hidden[0]}}


def sb3_play(work, library, tick):
    from stable_baselines3.common.evaluation import evaluate_policy

    model = sb3_model(work, library)
    repeat_for_ever(
        work,
        lambda: sum(evaluate_policy(model, model.env, work.n_envs, return_episode_rewards=True)[1]),
        lambda observation: model.predict(observation, deterministic=True),
        tick,
    )


# Tianshou


def tianshou_algorithm(work, env):
    import torch
    from gymnasium.spaces import flatdim
    from tianshou.algorithm import A2C, DQN, PPO, TD3
    from tianshou.algorithm.modelfree.ddpg import ContinuousDeterministicPolicy
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory, RMSpropOptimizerFactory
    from tianshou.exploration import GaussianNoise
    from tianshou.utils.net.common import ModuleWithVectorOutput, Net, get_dict_state_decorator
    from tianshou.utils.net.continuous import ContinuousActorDeterministic, ContinuousCritic
    from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic

    observations, actions, adam = (
        env.observation_space,
        env.action_space,
        AdamOptimizerFactory(3e-4),
    )

    class Convs(ModuleWithVectorOutput):
        def __init__(self):
            super().__init__(*work.hidden)
            self.layers = torch_convs(work, observations)

        def forward(self, obs, state=None, info=None):
            return self.layers(torch.as_tensor(obs, dtype=torch.float32) / 255), state

    def trunk(kind=Net, **options):
        sizes = {"state_shape": flatdim(observations), "hidden_sizes": work.hidden}
        return Convs() if work.convs else kind(**sizes, **options)

    def discrete(net):
        return DiscreteActor(preprocess_net=net, action_shape=actions.n, softmax_output=False)

    if work.algo == "dqn":
        model = discrete(trunk())
        policy = DiscreteQLearningPolicy(model=model, action_space=actions, eps_training=EPSILON)
        options = {"target_update_freq": TARGET_INTERVAL, "is_double": False, "huber_loss_delta": 1}
        return DQN(policy=policy, optim=adam, **options)
    if work.algo in ("a2c", "ppo"):
        net, critic_net = (trunk(activation=torch.nn.Tanh) for _ in range(2))
        critic = DiscreteCritic(preprocess_net=critic_net)
        parts = {"policy": DiscreteActorPolicy(actor=discrete(net), action_space=actions)}
        parts |= {"critic": critic, "ent_coef": 0, "max_grad_norm": 0.5}
        if work.algo == "a2c":
            return A2C(**parts, optim=RMSpropOptimizerFactory(7e-4, eps=1e-5))
        return PPO(**parts, optim=adam)

    kinds = Net, ContinuousActorDeterministic, ContinuousCritic
    if work.replay == "hindsight":
        shapes = {key: space.shape for key, space in observations.items()}
        kinds = map(get_dict_state_decorator(shapes, list(shapes))[0], kinds)
    net, make_actor, make_critic = kinds
    actor = make_actor(preprocess_net=trunk(net), action_shape=actions.shape)
    policy = ContinuousDeterministicPolicy(
        actor=actor, exploration_noise=GaussianNoise(sigma=NOISE), action_space=actions
    )
    critic = make_critic(preprocess_net=trunk(net, action_shape=actions.shape, concat=True))
    return TD3(policy=policy, policy_optim=adam, critic=critic, critic_optim=adam)


def tianshou_buffer(work, env):
    from tianshou import data

    if work.replay == "prioritized":
        return data.PrioritizedVectorReplayBuffer(CAPACITY, work.n_envs, alpha=0.6, beta=0.4)
    if work.replay == "hindsight":
        goals = {"compute_reward_fn": env.unwrapped.compute_reward, "future_k": 4}
        horizon = env.spec.max_episode_steps
        return data.HERVectorReplayBuffer(CAPACITY, work.n_envs, horizon=horizon, **goals)
    size = CAPACITY if work.algo in ("dqn", "td3") else work.batch
    return data.VectorReplayBuffer(size, work.n_envs)


def tianshou_run(work, tick):
    import gymnasium
    import torch
    from tianshou.data import Collector
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.torch_utils import policy_within_training_step

    env, envs = (
        gymnasium.make(work.env),
        DummyVectorEnv([lambda: gymnasium.make(work.env)] * work.n_envs),
    )
    envs.seed(0)
    torch.manual_seed(0)
    learner = tianshou_algorithm(work, env)
    if work.algo in WITHOUT_TRAINING:
        collector = Collector(learner, envs)
        with torch.no_grad():
            repeat_for_ever(
                work,
                lambda: collector.collect(
                    n_episode=work.n_envs, reset_before_collect=True
                ).lens.sum(),
                learner.policy.compute_action,
                tick,
            )
    is_off_policy = work.algo in ("dqn", "td3")
    collector = Collector(
        learner, envs, tianshou_buffer(work, env), exploration_noise=is_off_policy
    )
    collector.reset()
    if is_off_policy:
        collector.collect(n_step=WARMUP, random=True)
    for n_batches in count(1):
        with policy_within_training_step(learner.policy):
            collector.collect(n_step=work.batch)
            if is_off_policy:
                for _ in range(work.updates):
                    learner.update(collector.buffer, work.minibatch)
            else:
                n_epochs = N_EPOCHS if work.algo == "ppo" else 1
                learner.update(collector.buffer, work.minibatch or None, n_epochs)
                collector.reset_buffer(keep_statistics=True)
        if n_batches % work.batches == 0:
            tick(collector.collect_step, [])


def run(tick, library, name, env_id, compiler):
    import benchmarks.workloads.envs  # noqa: F401  (it registers them)

    work = WORKLOADS[name]._replace(env=env_id)
    if library == "tianshou":
        tianshou_run(work, tick)
    elif library == "rlkit" and work.algo in WITHOUT_TRAINING:
        rlkit_play(work, tick)
    elif library == "rlkit":
        rlkit_train(partial(rlkit_algorithm, work), tick, compiler=compiler)
    elif work.algo in WITHOUT_TRAINING:
        sb3_play(work, MODULES[library], tick)
    else:
        sb3_train(sb3_model(work, MODULES[library]), tick, work.batch * work.batches)
