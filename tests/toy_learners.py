"""An algorithm that pools its own gradient, and a launcher that can be told to fail."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch

import rlkit
from rlkit import logger
from tests.toy_envs import Walk

FAULT = "LEARNER_FAULT"  # the variable holds "KIND RANK ITERATION"


class Pooling(rlkit.BatchPolopt):
    """REINFORCE. With `noise`, each learner's global generators and its own one matter too."""

    noise = 0.0

    def init_opt(self):
        self.rng = np.random.default_rng(self.learners.rank)

    def optimize_policy(self, itr, samples_data):
        log_prob = self.policy.distribution(samples_data).log_prob(samples_data["actions"])
        draw = float(torch.rand(())) + np.random.random()
        loss = -(log_prob * samples_data["advantages"]).mean()
        self.policy.zero_grad()
        (loss * (1 + self.noise * (draw + self.rng.random()))).backward()
        for weight in self.policy.parameters():
            weight.data -= 0.01 * self.learners.mean(weight.grad, len(log_prob))
        logger.record_tabular("Loss", loss)
        logger.record_tabular("DifferentDraws", len(set(self.learners.gather(draw))))
        fail_as_told(self, itr)


def fail_as_told(algo, itr):
    kind, *place = os.environ.get(FAULT, "none").split()
    if place[1:] != [str(itr)] or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        return
    algo.learners.timeout = 1
    if place[0] != str(algo.learners.rank):
        return
    match kind:
        case "raise":
            raise ZeroDivisionError("as told")
        case "hang":
            time.sleep(1000)
        case "drift":
            next(algo.policy.parameters()).data += 1e-6
        case _:
            os.kill(os.getpid(), getattr(signal, kind))


def build(noise=0.0, env=Walk, policy=None, **arguments):
    env = rlkit.make_env(env)
    policy = policy or rlkit.MLPPolicy(env.spec, (8,))
    sizes = {"n_itr": 6, "batch_size": 60, "n_envs": 3, "max_path_length": 15}
    algo = Pooling(env, policy, rlkit.ZeroBaseline(env.spec), center_adv=False, **sizes | arguments)
    algo.noise = noise
    return algo


def noisy(variant):
    """Its episodes go on from batch to batch, so an exact resume needs every learner's envs."""
    algo = build(noise=0.5, whole_paths=False)
    Path(f"pid_{algo.learners.rank}").write_text(str(os.getpid()))
    algo.train()


def listening_addresses():
    connections = psutil.Process().net_connections()
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}


if __name__ == "__main__":
    options = {"n_learners": 2, "log_dir": "run"} if "--start-them" in sys.argv else {}
    run_dir = rlkit.run_experiment(noisy, seed=1, **options)
    Path(f"returned_{os.environ.get('RANK')}").write_text(str(run_dir))
