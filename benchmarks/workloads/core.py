"""PPO, TRPO and SAC in each library."""

import os
from functools import partial

FOR_EVER = 10**9
MODULES = {"sb3": "stable_baselines3", "sbx": "sbx"}  # which have the same interface
N_ENVS, HIDDEN = 16, [64, 64]
BATCH = {"trpo": 4096, "ppo": 2048}
# SAC's workloads: the width of its networks, its envs, and the env steps between rounds of updates.
SAC_SIZES = {"sac": (64, 4, 20), "sac-wide": (256, 4, 20)}
SAC_SIZES |= {"sac-single": (64, 1, 1), "sac-wide-single": (256, 1, 1)}
SAC_WARMUP, SAC_STEPS_PER_TICK = 300, 500


def rlkit_train(build, tick, seed=0, n_parallel=1, compiler="auto"):
    """With its defaults: a row, a log and a snapshot on disk in every iteration."""
    from rlkit import run_experiment

    def callback(algo, itr, row):
        tick(row["TotalEnvSteps"], [row.get("AverageReturn")] * row.get("NumTrajs", 0))

    options = {"seed": seed, "n_parallel": n_parallel, "compiler": compiler}
    run_experiment(lambda _: build().train([callback]), **options)


def rlkit_sac(tick, name, env_id, compiler="auto", device="cpu"):
    from rlkit import SAC, ContinuousMLPQFunction, TanhGaussianMLPPolicy, make_env

    width, n_envs, batch_size = SAC_SIZES[name]
    sizes = {"n_envs": n_envs, "batch_size": batch_size, "warmup_steps": SAC_WARMUP}
    sizes |= {"batches_per_itr": SAC_STEPS_PER_TICK // batch_size, "n_timesteps": FOR_EVER}

    def build():
        env, kinds = make_env(env_id), (TanhGaussianMLPPolicy, ContinuousMLPQFunction)
        return SAC(env, *(kind(env, [width, width]) for kind in kinds), device=device, **sizes)

    rlkit_train(build, tick, compiler=compiler)


def rlkit_workload(tick, algo, env_id, subprocesses, compiler):
    from rlkit import PPO, TRPO, MLPBaseline, MLPPolicy, make_env

    algo, _, variant = algo.partition("-")
    ppo, make_policy = PPO, partial(MLPPolicy, hidden_sizes=HIDDEN, normalize_obs=True)
    make_baseline = partial(MLPBaseline, hidden_sizes=HIDDEN, n_epochs=10, minibatch_size=256)
    if variant in ("subclass", "policy", "scratch"):
        from benchmarks import own_code

        ppo = {"subclass": own_code.PenalizedPPO, "scratch": own_code.OwnPPO}.get(variant, PPO)
        make_policy = own_code.NormalizedPolicy if variant == "policy" else make_policy

    def build():
        env = make_env(env_id)
        parts = env, make_policy(env), make_baseline(env)
        shared = {"n_timesteps": FOR_EVER, "batch_size": BATCH[algo], "n_envs": N_ENVS}
        shared |= {"whole_paths": False, "gae_lambda": 0.95}
        if algo == "trpo":
            return TRPO(*parts, optimizer_args={"cg_iters": 10, "reg_coeff": 0.1}, **shared)
        if variant == "scratch":
            return ppo(*parts, **shared)
        shared |= {"n_epochs": 10, "minibatch_size": 64, "recompute_advantages": False}
        return ppo(*parts, **shared)

    rlkit_train(build, tick, 0, len(os.sched_getaffinity(0)) if subprocesses else 1, compiler)


def rlkit_tuned(tick, env_id, seed, compiler):
    from rlkit.experiment.presets import build_algorithm, make_variant

    rlkit_train(lambda: build_algorithm(make_variant("trpo", env_id, {})), tick, seed, 1, compiler)


def sb3_envs(env_id, n_envs, subprocesses, seed, norm_reward):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

    # Forked, so that each of them need not import torch again.
    kind = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    envs = make_vec_env(env_id, n_envs, seed, **kind if subprocesses else {})
    return VecNormalize(envs, norm_reward=norm_reward)


def sb3_train(model, tick, steps_per_tick=1):
    from stable_baselines3.common.callbacks import BaseCallback

    class Ticking(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_start(self):
            if model.num_timesteps and not model.num_timesteps % steps_per_tick:
                tick(model.num_timesteps, [episode["r"] for episode in model.ep_info_buffer])
                model.ep_info_buffer.clear()

    try:
        model.learn(FOR_EVER, Ticking())
    finally:
        model.env.close()


def sb3_sac(tick, name, env_id, library="stable_baselines3", device="cpu"):
    from stable_baselines3.common.env_util import make_vec_env

    width, n_envs, batch_size = SAC_SIZES[name]
    sizes = {"train_freq": batch_size // n_envs, "gradient_steps": batch_size}
    sizes |= {"learning_starts": SAC_WARMUP, "policy_kwargs": {"net_arch": [width, width]}}
    envs = make_vec_env(env_id, n_envs, 0)
    model = __import__(library).SAC("MlpPolicy", envs, seed=0, device=device, **sizes)
    sb3_train(model, tick, SAC_STEPS_PER_TICK)


def sb3_workload(tick, algo, env_id, subprocesses, library):
    envs = sb3_envs(env_id, N_ENVS, subprocesses, 0, norm_reward=False)
    shared = {"n_steps": BATCH[algo] // N_ENVS, "seed": 0, "policy_kwargs": {"net_arch": HIDDEN}}
    shared["device"] = "cpu"  # its default takes a GPU, which is slower for such networks
    if algo == "trpo":
        from sb3_contrib import TRPO

        trpo_args = {"cg_max_steps": 10, "n_critic_updates": 10, "batch_size": 256}
        model = TRPO("MlpPolicy", envs, **trpo_args, **shared)
    else:
        model = __import__(library).PPO("MlpPolicy", envs, n_epochs=10, batch_size=64, **shared)
    sb3_train(model, tick)


def sb3_tuned(tick, env_id, seed):
    """HalfCheetah's entry in hyperparams/trpo.yml of rl_zoo3 2.9.2."""
    from sb3_contrib import TRPO

    envs = sb3_envs(env_id, 2, False, seed, norm_reward=True)
    tuned = {"n_steps": 1024, "batch_size": 128, "cg_damping": 0.1, "cg_max_steps": 25}
    tuned |= {"n_critic_updates": 20, "learning_rate": 1e-3, "target_kl": 0.04, "device": "cpu"}
    sb3_train(TRPO("MlpPolicy", envs, gamma=0.99, gae_lambda=0.95, seed=seed, **tuned), tick)


def tianshou_workload(tick, algo, env_id, subprocesses):
    import gymnasium
    import torch
    from tianshou.algorithm import PPO, TRPO
    from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy, ProbabilisticActorPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv, SubprocVectorEnv, VectorEnvNormObs
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
    from tianshou.utils.net.discrete import DiscreteActor
    from tianshou.utils.torch_utils import policy_within_training_step

    env = gymnasium.make(env_id)
    space, shape = env.action_space, env.observation_space.shape
    kind = SubprocVectorEnv if subprocesses else DummyVectorEnv
    envs = VectorEnvNormObs(kind([lambda: gymnasium.make(env_id)] * N_ENVS))
    envs.seed(0)
    torch.manual_seed(0)

    def net():
        return Net(state_shape=shape, hidden_sizes=HIDDEN, activation=torch.nn.Tanh)

    def gaussian(outputs):
        return torch.distributions.Independent(torch.distributions.Normal(*outputs), 1)

    if isinstance(space, gymnasium.spaces.Discrete):
        actor = DiscreteActor(preprocess_net=net(), action_shape=space.n, softmax_output=False)
        policy = DiscreteActorPolicy(actor=actor, action_space=space)
    else:
        actor = ContinuousActorProbabilistic(
            preprocess_net=net(), action_shape=space.shape, unbounded=True
        )
        policy = ProbabilisticActorPolicy(actor=actor, dist_fn=gaussian, action_space=space)
    parts = {"policy": policy, "critic": ContinuousCritic(preprocess_net=net())}
    parts["max_batchsize"] = BATCH[algo]
    if algo == "trpo":  # its value epochs can only use the whole batch, which is less work
        learner = TRPO(**parts, optim=AdamOptimizerFactory(lr=1e-3), optim_critic_iters=10)
        epochs = {"batch_size": None, "repeat": 1}
    else:
        learner = PPO(**parts, optim=AdamOptimizerFactory(lr=3e-4), ent_coef=0, max_grad_norm=0.5)
        epochs = {"batch_size": 64, "repeat": 10}
    collector = Collector(learner, envs, VectorReplayBuffer(BATCH[algo], N_ENVS))
    collector.reset()
    try:
        while True:
            with policy_within_training_step(policy):
                stats = collector.collect(n_step=BATCH[algo])
                learner.update(collector.buffer, **epochs)
            collector.reset_buffer(keep_statistics=True)
            tick(collector.collect_step, stats.returns)
    finally:
        envs.close()


def run(tick, library, name, env_id, compiler, subprocesses=False, seed=0):
    if library == "tianshou":
        tianshou_workload(tick, name, env_id, subprocesses)
    elif library == "rlkit" and name == "tuned":
        rlkit_tuned(tick, env_id, seed, compiler)
    elif library == "rlkit" and name in SAC_SIZES:
        rlkit_sac(tick, name, env_id, compiler)
    elif library == "rlkit":
        rlkit_workload(tick, name, env_id, subprocesses, compiler)
    elif name == "tuned":
        sb3_tuned(tick, env_id, seed)
    elif name in SAC_SIZES:
        sb3_sac(tick, name, env_id, MODULES[library])
    else:
        sb3_workload(tick, name, env_id, subprocesses, MODULES[library])
