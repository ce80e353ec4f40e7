"""One SAC policy for the ten tasks of Meta-World's MT10, each with 50 goals that it is shown.

Meta-World pins an old MuJoCo, so `pip install metaworld` in a virtual environment of its own.
"""

import gymnasium
import metaworld
import numpy as np

from rlkit import (
    SAC,
    ContinuousMLPQFunction,
    TanhGaussianMLPPolicy,
    load_progress,
    make_env,
    make_multitask_env,
    run_experiment,
)


class RandomGoals(gymnasium.Env):
    """One of Meta-World's envs, which draws one of its `goals` for each episode."""

    max_path_length = 500

    def __init__(self, env_class, goals):
        self.env, self.goals = env_class(), goals
        self.action_space = self.env.action_space
        # The tasks' own spaces differ in the bounds of the goal.
        shape = self.env.observation_space.shape
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.env.set_task(self.goals[self.np_random.integers(len(self.goals))])
        return self.env.reset()

    def step(self, action):
        return self.env.step(action)  # rlkit makes SuccessRate of info["success"]

    def close(self):
        self.env.close()


def experiment(variant):
    mt10, tasks = metaworld.MT10(seed=0), {}
    for name, env_class in mt10.train_classes.items():
        goals = [goal for goal in mt10.train_tasks if goal.env_name == name]
        tasks[name] = make_env(RandomGoals, env_class=env_class, goals=goals)
    env = make_multitask_env(tasks)
    policy = TanhGaussianMLPPolicy(env.spec, (256, 256), normalize_obs=True)
    qf = ContinuousMLPQFunction(env.spec, (256, 256), normalize_obs=True)
    SAC(env, policy, qf, eval_interval=variant["n_itr"], **variant).train()


# These sizes are for a first look. The benchmark has 20 million steps, in episodes of 500.
VARIANT = {
    "max_path_length": 150,
    "n_itr": 10,
    "n_envs": 10,
    "batch_size": 100,
    "batches_per_itr": 30,
    "updates_per_step": 0.1,
    "learning_rate": 1e-3,
    "temperature": 0.2,
    "eval_episodes": 2,
}


def main(variant):
    run = run_experiment(experiment, variant, "multitask_metaworld", "mt10", seed=1, resume=True)
    for column, values in load_progress(run).items():
        if column.endswith("EvalSuccessRate"):
            print(f"{column}: {values[-1]:.0%}")


if __name__ == "__main__":
    main(VARIANT)
