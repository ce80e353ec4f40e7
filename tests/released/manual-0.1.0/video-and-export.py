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
