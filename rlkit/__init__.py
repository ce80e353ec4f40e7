"""rllab-style reinforcement learning on PyTorch and gymnasium.

The names here are the public ones. They load on first use, so that workers and `rlkit --help`
do not wait for torch.
"""

import importlib
from typing import Any

from rlkit.run.platforms import limit_accelerate_threads as _limit_accelerate_threads

_limit_accelerate_threads()

import gymnasium  # noqa: E402  (it loads NumPy)

__version__ = "0.3.0"

_NAMES_BY_MODULE = {
    "algos.a2c": ["A2C"],
    "algos.a3c": ["A3C"],
    "algos.acktr": ["ACKTR"],
    "algos.batch_polopt": ["BatchPolopt"],
    "algos.cem": ["CEM"],
    "algos.cma_es": ["CMAES"],
    "algos.crossq": ["CrossQ"],
    "algos.ddpg": ["DDPG"],
    "algos.dqn": ["DQN"],
    "algos.iql": ["IQL"],
    "algos.losses.demonstrations": ["collect_demonstrations"],
    "algos.losses.imitation": ["ImitationLoss"],
    "algos.losses.mirror": ["MirrorLoss"],
    "algos.losses.term": ["LossTerm"],
    "algos.maml.adapt": ["adapt"],
    "algos.maml.base": ["BatchMAMLPolopt"],
    "algos.maml.ppo": ["MAMLPPO"],
    "algos.maml.trpo": ["MAMLTRPO"],
    "algos.maml.vpg": ["MAMLVPG"],
    "algos.model_based.dynamics": ["DynamicsEnsemble"],
    "algos.model_based.mb_mpo": ["MBMPO"],
    "algos.model_based.me_trpo": ["METRPO"],
    "algos.off_policy": ["OffPolicyPolopt"],
    "algos.ppo": ["PPO"],
    "algos.pqn": ["PQN"],
    "algos.sac": ["SAC"],
    "algos.td3": ["TD3"],
    "algos.td3_bc": ["TD3BC"],
    "algos.td7": ["TD7"],
    "algos.tqc": ["TQC"],
    "algos.trpo": ["TNPG", "TRPO"],
    "algos.vpg": ["VPG"],
    "baselines.base": ["BatchedBaseline", "ZeroBaseline", "compute_advantages"],
    "baselines.critic": ["Critic"],
    "baselines.built_in": ["ConvBaseline", "MLPBaseline"],
    "baselines.linear": ["LinearFeatureBaseline"],
    "baselines.neural": ["NeuralBaseline"],
    "networks.q_functions": ["ContinuousMLPQFunction"],
    "networks.td7": ["TD7Policy", "TD7QFunction"],
    "baselines.shared": ["SharedBaseline"],
    "data.datasets": ["load_paths", "save_paths"],
    "data.paths": ["PathBatch"],
    "envs.batch": ["EnvBatch", "Step"],
    "envs.tasks.cheetah": ["HalfCheetahRandDirec", "HalfCheetahRandVel"],
    "envs.tasks.point": ["PointEnvRandGoal"],
    "envs.tasks.bandit": ["BernoulliBandit"],
    "envs.tasks.rl2": ["RL2Env"],
    "envs.recipe": ["EnvRecipe", "make_env"],
    "envs.makers": [
        "make_atari",
        "make_multitask_env",
        "make_vec_env",
        "normalize",
        "with_action_mask",
    ],
    "envs.spec": ["EnvSpec"],
    "envs.tasks.contract": ["AppendTaskContext"],
    "experiment.runs": ["resume_experiment", "run_experiment"],
    "experiment.sweeps": ["run_sweep"],
    "experiment.training": ["train"],
    "experiment.tuning.search": ["tune"],
    "experiment.variants": ["VariantGenerator"],
    "optimizers.conjugate_gradient": ["ConjugateGradientOptimizer"],
    "optimizers.gradient_step": ["GradientStep"],
    "data.minibatches": ["minibatches"],
    "networks.modules": ["soft_update"],
    "networks.policies.bounded": ["DeterministicMLPPolicy", "TanhGaussianMLPPolicy"],
    "networks.policies.conv": ["CategoricalConvPolicy", "ConvPolicy", "GaussianConvPolicy"],
    "networks.policies.mlp": ["CategoricalMLPPolicy", "GaussianMLPPolicy", "MLPPolicy"],
    "networks.policies.per_agent": ["AgentPolicies"],
    "networks.policies.q_policy": ["ConvQPolicy", "MLPQPolicy", "QPolicy"],
    "networks.policies.random": ["RandomPolicy"],
    "networks.policies.gru_lstm": [
        "CategoricalGRUPolicy",
        "CategoricalLSTMPolicy",
        "GaussianGRUPolicy",
        "GaussianLSTMPolicy",
    ],
    "networks.policies.recurrent": ["RecurrentPolicy"],
    "networks.policies.recurrent_q": ["GRUQPolicy", "LSTMQPolicy"],
    "networks.policies.stochastic": ["StochasticPolicy"],
    "data.replay.buffer": ["ReplayBuffer"],
    "data.replay.hindsight": ["HindsightReplay"],
    "results.comparison": ["compare"],
    "export.onnx": ["export_onnx"],
    "results.plots": ["plot"],
    "results.progress": ["load_progress"],
    "results.report": ["report"],
    "results.runs": ["load_runs"],
    "results.loading": ["load_policy", "load_snapshot", "save_policy"],
    "export.video": ["RecordVideo", "record_video"],
    "run.context": ["set_seed"],
    "samplers.evaluation": ["evaluate", "rollout"],
    "samplers.vectorized": ["VectorizedSampler"],
    "tracing.units": ["traceable"],
    "types": ["Actor"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

# `from rlkit import *` must work without MuJoCo.
__all__ = ["logger", *(name for name, module in _MODULES.items() if module != "envs.tasks.cheetah")]

gymnasium.register(
    "rlkit/PointEnvRandGoal-v0",
    "rlkit:PointEnvRandGoal",
    max_episode_steps=100,
    vector_entry_point="rlkit.envs.tasks.point:PointVectorEnv",
)
gymnasium.register("rlkit/BernoulliBandit-v0", "rlkit:BernoulliBandit")
for _task in "HalfCheetahRandDirec", "HalfCheetahRandVel":
    gymnasium.register(f"rlkit/{_task}-v0", f"rlkit:{_task}", max_episode_steps=200)


def __getattr__(name: str) -> Any:
    if name == "logger":
        return importlib.import_module("rlkit.logger")
    if name not in _MODULES:
        raise AttributeError(f"module 'rlkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rlkit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(["logger", *_MODULES])
