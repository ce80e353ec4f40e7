"""The workloads on simulators and GPUs, for each library."""

from dataclasses import asdict
from functools import partial

import torch

from benchmarks.workloads import core
from benchmarks.workloads.core import FOR_EVER, rlkit_train

STEPS, EPOCHS, MINIBATCHES = 24, 5, 4
SWINGUP = "Mjlab-Cartpole-Swingup"


class Walkers:
    """A damped nonlinear system of 36 numbers, 12 of which are paid for following a command.

    It has the sizes of legged locomotion and rsl_rl's contract, and costs next to nothing.
    """

    num_actions, max_episode_length = 12, 200

    def __init__(self, num_envs, device, pack=dict):
        self.num_envs, self.device, self.pack, self.cfg = num_envs, device, pack, {}
        fixed = torch.Generator().manual_seed(0)
        self.drift = (torch.randn(36, 36, generator=fixed) / 8).to(device)
        self.gain = (torch.randn(12, 36, generator=fixed) / 4).to(device)
        self.rows = torch.randn(num_envs, 48, device=device) / 2
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)

    def get_observations(self):
        return self.pack({"policy": self.rows})

    def step(self, actions):
        state, command = self.rows.split([36, 12], 1)
        state = 0.8 * state + 0.4 * torch.tanh(state @ self.drift + actions @ self.gain)
        rewards = (-4 * (state[:, :12] - command).square().mean(1)).exp()
        self.episode_length_buf += 1
        has_fallen = state[:, 20].abs() > 1.5
        is_late = (self.episode_length_buf >= self.max_episode_length) & ~has_fallen
        dones = has_fallen | is_late
        self.episode_length_buf *= ~dones
        starts = torch.randn_like(self.rows) / 2
        self.rows = starts.where(dones[:, None], torch.cat([state, command], 1))
        return self.get_observations(), rewards, dones, {"time_outs": is_late}


def rlkit_walkers(tick, device, widths, n_envs=4096, precision="float32"):
    from rlkit import PPO, GaussianMLPPolicy, MLPBaseline, make_vec_env

    def build():
        env = make_vec_env(Walkers(n_envs, device))
        policy = GaussianMLPPolicy(env, widths, hidden_nonlinearity="elu", normalize_obs=True)
        baseline = MLPBaseline(env, widths, hidden_nonlinearity="elu")
        sizes = {"batch_size": n_envs * STEPS, "minibatch_size": n_envs * STEPS // MINIBATCHES}
        sizes |= {"n_epochs": EPOCHS, "recompute_advantages": False, "n_timesteps": FOR_EVER}
        options = {"entropy_coeff": 0.01, "desired_kl": 0.02, "precision": precision}
        return PPO(env, policy, baseline, device=device, **sizes, **options)

    rlkit_train(build, tick, seed=1)


def rsl_rl_run(runner, tick, last_returns=lambda logger: ()):
    """Tick after each row that its logger writes."""
    log, n_steps = runner.logger.log, 0

    def log_and_tick(*args, **kwargs):
        nonlocal n_steps
        log(*args, **kwargs)
        n_steps += runner.env.num_envs * runner.cfg["num_steps_per_env"]
        tick(n_steps, last_returns(runner.logger))

    runner.logger.log = log_and_tick
    runner.learn(FOR_EVER, init_at_random_ep_len=True)


def rsl_rl_walkers(tick, device, widths, n_envs=4096, precision="float32"):
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    network = {"class_name": "MLPModel", "hidden_dims": widths, "activation": "elu"}
    network["obs_normalization"] = True
    algorithm = {"class_name": "PPO", "num_learning_epochs": EPOCHS}
    algorithm |= {"num_mini_batches": MINIBATCHES, "use_mixed_precision": precision == "bfloat16"}
    config = {
        "num_steps_per_env": STEPS,
        "save_interval": FOR_EVER,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": algorithm,
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
    }
    env = Walkers(n_envs, device, partial(TensorDict, batch_size=[n_envs]))
    rsl_rl_run(OnPolicyRunner(env, config, "logs", device), tick)


def rlkit_swingup(tick, seed):
    from rlkit.experiment.presets import build_algorithm, variant_and_env

    def build():
        settings = {"n_envs": 256, "device": "cpu", "n_itr": 500}
        return build_algorithm(*variant_and_env("ppo", f"mjlab:{SWINGUP}", settings))

    rlkit_train(build, tick, seed)


def rsl_rl_swingup(tick, seed):
    """With the settings that mjlab gives for the task."""
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

    config, agent = load_env_cfg(SWINGUP), load_rl_cfg(SWINGUP)
    config.scene.num_envs, config.seed, agent.seed, agent.logger = 256, seed, seed, "tensorboard"
    env = RslRlVecEnvWrapper(ManagerBasedRlEnv(config, "cpu"), agent.clip_actions)
    runner = MjlabOnPolicyRunner(env, asdict(agent), "logs", "cpu")
    rsl_rl_run(runner, tick, lambda logger: logger.rewbuffer)  # its last 100 episodes


rlkit_sac = partial(core.rlkit_sac, name="sac-wide", env_id="HalfCheetah-v5")
sb3_sac = partial(core.sb3_sac, name="sac-wide", env_id="HalfCheetah-v5")


def rlkit_pong(tick, device):
    from rlkit import PPO, CategoricalConvPolicy, SharedBaseline, make_atari

    def build():
        policy = CategoricalConvPolicy(env := make_atari("ALE/Pong-v5"))
        sizes = {"n_envs": 8, "batch_size": 1024, "minibatch_size": 256, "n_epochs": 4}
        sizes |= {"whole_paths": False, "recompute_advantages": False, "n_timesteps": FOR_EVER}
        return PPO(env, policy, SharedBaseline(policy), device=device, **sizes)

    rlkit_train(build, tick, seed=1, n_parallel=8)


def sb3_pong(tick, device):
    """The same preprocessing and the same network, with a process for each env."""
    from gymnasium import make
    from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import SubprocVecEnv

    def pong():
        return FrameStackObservation(AtariPreprocessing(make("ale_py:ALE/Pong-v5", frameskip=1)), 4)

    envs = SubprocVecEnv([pong] * 8, "fork")
    core.sb3_train(
        PPO("CnnPolicy", envs, n_steps=128, batch_size=256, n_epochs=4, device=device), tick
    )
