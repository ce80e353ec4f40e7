"""PPO with and without imitation on Pendulum-v1, and with and without symmetry on Walker2d-v5."""

import argparse
import contextlib
import io
import tempfile

import numpy as np

import rlkit

# Walker2d-v5 observes the torso, then each leg's three joints; and then the same for velocities.
WALKER_OBS = [0, 1, 5, 6, 7, 2, 3, 4, 8, 9, 10, 14, 15, 16, 11, 12, 13]
WALKER_ACTIONS = [3, 4, 5, 0, 1, 2]


def ppo(env, seed, n_timesteps, **settings):
    with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stdout(io.StringIO()):
        run = {"log_dir": run_dir, "seed": seed, "n_parallel": 1, "n_timesteps": n_timesteps}
        rlkit.train("ppo", env, **run, **settings)
        return rlkit.load_policy(run_dir), rlkit.load_progress(run_dir)


def imitation(seeds, env="Pendulum-v1", target=-250):
    expert, _ = ppo(env, 0, 300_000)
    paths = rlkit.collect_demonstrations(env, expert, 20, noise=0.3, min_return=-400, seed=0)
    print(f"{len(paths)} of 20 episodes kept. Env steps until an evaluation reaches {target}:")
    for name, imitates in ("PPO", False), ("PPO with imitation", True):
        steps = []
        for seed in seeds:
            terms = [rlkit.ImitationLoss(paths, weight=(1, 0))] if imitates else []
            _, progress = ppo(env, seed, 300_000, target_return=target, extra_losses=terms)
            reached = progress["EvalAverageReturn"][-1] >= target
            steps.append(f"{progress['TotalEnvSteps'][-1]:,.0f}" if reached else "never")
        print(f"{name}: {'; '.join(steps)}", flush=True)


def mirror(seeds, env="Walker2d-v5"):
    print("After 80,000 steps, the asymmetry on 10 new episodes (and their mean return):")
    for weight in (0, 4):
        results = []
        for seed in seeds:
            term = rlkit.MirrorLoss(WALKER_OBS, WALKER_ACTIONS, weight=weight)
            policy, _ = ppo(env, seed, 80_000, extra_losses=[term] if weight else [])
            paths = [rlkit.rollout(env, policy, deterministic=True, seed=n) for n in range(10)]
            batch = {"observations": np.concatenate([path["observations"] for path in paths])}
            score = np.mean([path["rewards"].sum() for path in paths])
            results.append(f"{term.asymmetry(policy, batch).item():.3g} ({score:.0f})")
        print(f"weight {weight}: {'; '.join(results)}", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("term", choices=["imitation", "mirror"])
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
args = parser.parse_args()
{"imitation": imitation, "mirror": mirror}[args.term](args.seeds)
