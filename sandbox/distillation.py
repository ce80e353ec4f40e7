"""Distillation: a student that sees only its sensors learns from a teacher that saw everything.

The student acts, the teacher labels each state that it reaches, and the loss is the squared
distance of their mean actions. The student's memory must find what its sensors do not show.
"""

import torch

from rlkit import (
    PPO,
    BatchPolopt,
    GaussianGRUPolicy,
    GaussianMLPPolicy,
    GradientStep,
    ImitationLoss,
    MLPBaseline,
    ZeroBaseline,
    evaluate,
    load_policy,
    make_vec_env,
    run_experiment,
    traceable,
)


class Drones:
    """Points that must hover at the origin, in a wind that no sensor shows.

    This has rsl_rl's contract, so any simulator with the groups `policy` and `critic` can take its
    place.
    """

    num_actions, max_episode_length = 2, 40

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.position, self.wind = torch.randn(2, num_envs, 2, device=device)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.thrust = torch.zeros_like(self.position)

    def get_observations(self):
        sensors = torch.cat([self.position, self.thrust], 1)
        return {"policy": sensors, "critic": torch.cat([sensors, self.wind], 1)}

    def step(self, actions):
        self.thrust = actions.clamp(-4, 4)
        self.position = self.position + 0.2 * (self.thrust + self.wind)
        rewards = (-self.position.norm(dim=1) * 2).exp()
        self.episode_length_buf += 1
        is_over = self.episode_length_buf >= self.max_episode_length
        self.episode_length_buf *= ~is_over
        position, wind = torch.randn(2, self.num_envs, 2, device=self.device)
        self.position = position.where(is_over[:, None], self.position)
        self.wind = wind.where(is_over[:, None], self.wind)
        self.thrust = self.thrust * ~is_over[:, None]
        return self.get_observations(), rewards, is_over, {"time_outs": is_over}


class Distillation(BatchPolopt):
    def __init__(self, env, student, teacher, **kwargs):
        super().__init__(env, student, ZeroBaseline(env.spec), **kwargs)
        self.teacher = teacher.to(self.device).eval()

    def init_opt(self):
        self.step = GradientStep(self.loss, torch.optim.Adam(self.policy.parameters(), 5e-3))

    @traceable
    def loss(self, batch):
        return ImitationLoss.distance(self.policy, batch)

    def optimize_policy(self, itr, samples_data):
        with torch.no_grad():
            labelled = samples_data | {"labels": self.teacher.distribution(samples_data).mean}
        for _ in range(4):
            self.step.epoch(labelled, self.batch_size // 4)


SIZES = {"n_envs": 256, "batch_size": 256 * 20}


def teach(variant):
    env = make_vec_env(Drones)
    teacher = GaussianMLPPolicy(env, (64, 64), observation_keys=["critic"])
    sizes = SIZES | {"minibatch_size": 640, "n_epochs": 5}
    PPO(env, teacher, MLPBaseline(env), learning_rate=2e-3, discount=0.9, **sizes | variant).train()


def distil(variant):
    env = make_vec_env(Drones)
    student = GaussianGRUPolicy(env, hidden_dim=32, init_std=0.2)  # it sees the group `policy`
    teacher = load_policy(variant["teacher"])
    Distillation(env, student, teacher, n_itr=variant["n_itr"], **SIZES).train()


if __name__ == "__main__":
    runs = {"teacher": run_experiment(teach, {"n_itr": 60}, "teacher", seed=1)}
    variant = {"teacher": str(runs["teacher"]), "n_itr": 40}
    runs["student"] = run_experiment(distil, variant, "student", seed=1)
    for name, run in runs.items():
        returns = evaluate(load_policy(run), make_vec_env(Drones), 200, seed=0)["returns"]
        print(f"The {name}'s mean return is {returns.mean():.1f}, of at most 40.")
