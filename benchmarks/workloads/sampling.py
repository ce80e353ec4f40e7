"""Sampling alone, with rlkit and with bare envs."""

import time
from itertools import count

import gymnasium


def bare(tick, env_id, n_envs, steps_each):
    """Steps and resets alone, with actions drawn beforehand: the limit for one core."""
    envs = [gymnasium.make(env_id) for _ in range(n_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    space = envs[0].action_space
    space.seed(0)
    draw = (lambda: int(space.sample())) if space.shape == () else space.sample
    actions = [[draw() for _ in envs] for _ in range(steps_each)]
    for n_batches in count(1):
        for row in actions:
            for env, action in zip(envs, row, strict=True):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
        tick(n_batches * n_envs * steps_each)


def sampler(tick, env_id, n_envs, steps_each, n_parallel=1, vectorized=False, then=None):
    """After each batch it can "read" every path's dict, or also "store" the batch in a replay."""
    import rlkit

    rlkit.set_seed(0)
    env, size = (rlkit.make_vec_env if vectorized else rlkit.make_env)(env_id), n_envs * steps_each
    policy = rlkit.MLPPolicy(env.spec, hidden_sizes=(64, 64), normalize_obs=True)
    replay, steps = rlkit.ReplayBuffer(env.spec, 100_000), 0
    options = {"n_envs": n_envs, "whole_paths": False, "n_parallel": n_parallel}
    with rlkit.VectorizedSampler(env, policy, size, **options) as source:
        while True:
            paths = source.obtain_samples()
            if then == "store":
                replay.add_paths(paths)
            steps += sum(len(path["rewards"]) for path in paths) if then else size
            tick(steps)


def maml(tick, n_tasks, vectorized=False):
    """The second iteration of MAML-TRPO with its defaults, again and again from one seed."""
    import rlkit

    env = (rlkit.make_vec_env if vectorized else rlkit.make_env)("rlkit/PointEnvRandGoal-v0")
    steps, ends = 0, []
    while True:
        began = time.perf_counter()
        rlkit.set_seed(0)
        parts = env, rlkit.GaussianMLPPolicy(env.spec, (64, 64)), rlkit.LinearFeatureBaseline(env)
        algo = rlkit.MAMLTRPO(*parts, meta_batch_size=n_tasks, n_itr=2)
        algo.train([lambda algo, *_: ends.append((time.perf_counter(), algo.total_env_steps))])
        (start, before), (stop, after) = ends[-2:]
        steps += after - before
        tick(steps, untimed=time.perf_counter() - began - (stop - start))
