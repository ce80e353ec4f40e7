from rlkit import compare, load_runs, plot, report, train

for step_size in (0.01, 0.05):
    for seed in (1, 2):
        train("trpo", "CartPole-v1", step_size=step_size, seed=seed, n_itr=2, batch_size=256, n_parallel=1)

runs = load_runs("data")
plot(runs, ["AverageReturn", "MeanKL"], output="curves.png")
table = compare(runs)
print(table.format("markdown"))
assert [row["group"] for row in table.rows] == ["step_size=0.01", "step_size=0.05"]
report(runs, "report.html")

from matplotlib.figure import Figure

ax = Figure(figsize=(4, 3)).subplots()
plot(runs, "MeanKL", "iteration", ax=ax, statistic="iqm", where={"step_size": 0.01})
ax.set_yscale("log")

for step_size in (0.01, 0.05):
    for seed in (1, 2):
        train("trpo", "Pendulum-v1", step_size=step_size, seed=seed, n_itr=2, batch_size=200, n_envs=1)

references = {"CartPole-v1": (0, 500), "Pendulum-v1": (-1600, 0)}
table = compare("data", aggregate=True, references=references)
assert [(row["group"], row["envs"]) for row in table.rows] == [("step_size=0.01", 2), ("step_size=0.05", 2)]
print(table.probabilities[0]["probability"])
plot("data", aggregate=True, references=references, output="aggregate.png")

from rlkit import TRPO, CategoricalMLPPolicy, LinearFeatureBaseline, RecordVideo, make_env
from rlkit import load_policy, record_video, run_experiment

def experiment(variant):
    env = make_env("CartPole-v1")
    algo = TRPO(env, CategoricalMLPPolicy(env.spec), LinearFeatureBaseline(env.spec), n_itr=2, batch_size=200)
    algo.train([RecordVideo(interval=10, max_path_length=5)])

run_dir = run_experiment(experiment, seed=1)
assert (run_dir / "videos/itr_1.mp4").exists()
record_video(load_policy(run_dir), "CartPole-v1", "cartpole.gif", max_path_length=5)

import numpy as np
import onnxruntime
from rlkit import export_onnx

policy = load_policy(run_dir)
session = onnxruntime.InferenceSession(export_onnx(policy, "policy.onnx"))
obs = np.float32([[0, 0.5, 0.1, -1]])
(actions,) = session.run(["action"], {"observation": obs})
assert actions[0] == policy.get_action(obs[0], deterministic=True)[0]
