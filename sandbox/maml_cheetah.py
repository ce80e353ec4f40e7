"""MAML on a cheetah that must find out which way to run. Prints the returns for each direction."""

from rlkit import adapt, load_policy, train

ENV = "rlkit/HalfCheetahRandDirec-v0"

run_dir = train("maml-trpo", ENV, seed=1, log_dir="data/maml_cheetah", resume=True)
settings = {"inner_lrs": [0.5], "paths_per_task": 10, "seed": 0}
returns = adapt(load_policy(run_dir), ENV, tasks=[1] * 5 + [-1] * 5, **settings)
for name, own in ("forwards", returns[:5]), ("backwards", returns[5:]):
    before, after = own.mean(0)
    print(f"{name}: {before:.0f} before adapting, {after:.0f} after one step")
