"""One library's side of benchmark_peers.py, which runs this in that library's own environment.

A learner calls `tick(total steps, returns of the new episodes)` after each iteration, for ever.
Orders come on stdin and answers go to stdout, as lines of JSON.
"""

import json
import os
import resource
import sys
import time
from contextlib import suppress
from functools import partial

import peer_envs  # noqa: F401  (it registers them)
import peer_works
from peer_works import FOR_EVER, WITHOUT_TRAINING, WORKS

N_ENVS, HIDDEN = 16, [64, 64]
BATCH = {"trpo": 4096, "ppo": 2048}
# SAC's works: the width of its networks, its envs, and the env steps between rounds of updates.
SAC_WORKS = {"sac": (64, 4, 20), "sac-wide": (256, 4, 20)}
SAC_WORKS |= {"sac-single": (64, 1, 1), "sac-wide-single": (256, 1, 1)}
SAC_WARMUP, SAC_STEPS_PER_TICK = 300, 500


def rlkit_train(build, n_parallel, seed, tick):
    from rlkit import run_experiment

    def callback(algo, itr, row):
        tick(row["TotalEnvSteps"], [row.get("AverageReturn")] * row.get("NumTrajs", 0))

    # With its defaults: a row, a log and a snapshot on disk in every iteration.
    options = {"seed": seed, "n_parallel": n_parallel}
    options |= {} if COMPILER == "auto" else {"compiler": COMPILER}
    run_experiment(lambda _: build().train([callback]), **options)


def rlkit_sac(work, env_id, tick):
    from rlkit import SAC, ContinuousMLPQFunction, TanhGaussianMLPPolicy, make_env

    width, n_envs, batch_size = SAC_WORKS[work]
    sizes = {"n_envs": n_envs, "batch_size": batch_size, "warmup_steps": SAC_WARMUP}
    sizes |= {"batches_per_itr": SAC_STEPS_PER_TICK // batch_size, "n_timesteps": FOR_EVER}

    def build():
        env, kinds = make_env(env_id), (TanhGaussianMLPPolicy, ContinuousMLPQFunction)
        return SAC(env, *(kind(env, [width, width]) for kind in kinds), **sizes)

    rlkit_train(build, 1, 0, tick)


def rlkit_workload(algo, env_id, subprocesses, tick):
    from rlkit import PPO, TRPO, MLPBaseline, MLPPolicy, make_env

    if algo in SAC_WORKS:
        return rlkit_sac(algo, env_id, tick)
    algo, _, variant = algo.partition("-")
    ppo, make_policy = PPO, partial(MLPPolicy, hidden_sizes=HIDDEN, normalize_obs=True)
    make_baseline = partial(MLPBaseline, hidden_sizes=HIDDEN, n_epochs=10, minibatch_size=256)
    if variant in ("subclass", "policy", "scratch"):
        import own_code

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

    rlkit_train(build, len(CORES) if subprocesses else 1, 0, tick)


def rlkit_tuned(env_id, seed, tick):
    from rlkit.experiment.presets import build_algorithm, make_variant

    rlkit_train(lambda: build_algorithm(make_variant("trpo", env_id, {})), 1, seed, tick)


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


def sb3_sac(work, env_id, tick, library):
    from stable_baselines3.common.env_util import make_vec_env

    width, n_envs, batch_size = SAC_WORKS[work]
    sizes = {"train_freq": batch_size // n_envs, "gradient_steps": batch_size}
    sizes |= {"learning_starts": SAC_WARMUP, "policy_kwargs": {"net_arch": [width, width]}}
    envs = make_vec_env(env_id, n_envs, 0)
    model = __import__(library).SAC("MlpPolicy", envs, seed=0, device="cpu", **sizes)
    sb3_train(model, tick, SAC_STEPS_PER_TICK)


def sb3_workload(algo, env_id, subprocesses, tick, library="stable_baselines3"):
    if algo in SAC_WORKS:
        return sb3_sac(algo, env_id, tick, library)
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


def sbx_workload(algo, env_id, subprocesses, tick):
    sb3_workload(algo, env_id, subprocesses, tick, "sbx")


def sb3_tuned(env_id, seed, tick):
    """HalfCheetah's entry in hyperparams/trpo.yml of rl_zoo3 2.9.2."""
    from sb3_contrib import TRPO

    envs = sb3_envs(env_id, 2, False, seed, norm_reward=True)
    tuned = {"n_steps": 1024, "batch_size": 128, "cg_damping": 0.1, "cg_max_steps": 25}
    tuned |= {"n_critic_updates": 20, "learning_rate": 1e-3, "target_kl": 0.04, "device": "cpu"}
    sb3_train(TRPO("MlpPolicy", envs, gamma=0.99, gae_lambda=0.95, seed=seed, **tuned), tick)


def tianshou_workload(algo, env_id, subprocesses, tick):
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


def other_workload(library, work, tick):
    module = {"sb3": "stable_baselines3"}.get(library, library)
    if library == "tianshou":
        peer_works.tianshou_run(work, tick)
    elif library == "rlkit" and work.algo in WITHOUT_TRAINING:
        peer_works.rlkit_play(work, tick)
    elif library == "rlkit":
        rlkit_train(partial(peer_works.rlkit_algorithm, work), 1, 0, tick)
    elif work.algo in WITHOUT_TRAINING:
        peer_works.sb3_play(work, module, tick)
    else:
        sb3_train(peer_works.sb3_model(work, module), tick, work.batch * work.batches)


def use_threads(library, n):
    if library == "sbx":  # XLA's pool cannot be resized, so confine it
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), CORES[:n])
    elif library != "rlkit":  # whose learner always has one
        import torch

        torch.set_num_threads(n)


class Stop(Exception):
    pass


def answer(**fields):
    print(json.dumps(fields), file=ANSWERS, flush=True)


def serve(library, algo, env_id):
    """{"subprocesses"} starts a new learner; {"threads", "seconds"} times its next iterations."""
    order, first_step, start = json.loads(input()), 0, 0.0

    def tick(steps, returns):
        nonlocal order, first_step, start
        seconds = time.perf_counter() - start
        if seconds < order.get("seconds", 0):
            return
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        answer(steps=steps - first_step, seconds=seconds, peak_mb=peak_mb)
        order = json.loads(sys.stdin.readline() or "{}")
        if "seconds" not in order:
            raise Stop
        use_threads(library, order["threads"])
        first_step, start = steps, time.perf_counter()

    while order:
        use_threads(library, len(CORES) if library == "sbx" else 1)  # new processes inherit it
        with suppress(Stop):
            if algo in WORKS:
                other_workload(library, WORKS[algo], tick)
            else:
                globals()[f"{library}_workload"](algo, env_id, order["subprocesses"], tick)


def race(library, env_id, seed, target, limit):
    """Train until the last 20 training episodes have a mean return of `target`."""
    episodes, start = [], time.perf_counter()

    def tick(steps, returns):
        episodes.extend(returns)
        score = sum(episodes[-20:]) / 20
        if score >= float(target) or time.perf_counter() - start > float(limit):
            answer(steps=steps, score=float(score))
            raise Stop

    use_threads(library, 1)
    with suppress(Stop):
        globals()[f"{library}_tuned"](env_id, int(seed), tick)


if __name__ == "__main__":
    CORES = sorted(os.sched_getaffinity(0))
    COMPILER, mode, *arguments = sys.argv[1:]
    with os.fdopen(os.dup(1), "w") as ANSWERS:
        os.dup2(2, 1)  # whatever a library prints must not pass for an answer
        {"serve": serve, "race": race}[mode](*arguments)
