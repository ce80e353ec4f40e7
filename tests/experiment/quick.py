"""Runs of `rlkit train` that take milliseconds."""

import json
from pathlib import Path

import rlkit

QUICK = {"n_itr": 1, "batch_size": 32, "n_envs": 2, "n_parallel": 1, "seed": 1}


def quick(algo="vpg", env="CartPole-v1", **settings):
    return rlkit.train(algo, env, **QUICK | settings)


def variant_of(run_dir):
    return json.loads(Path(run_dir, "variant.json").read_text())
