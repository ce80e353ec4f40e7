"""MAML on Meta-World's ML1, where a task is a goal that the policy is not shown.

It trains on 50 goals, and reports how often it reaches held-out ones after one inner step.
Meta-World pins an old MuJoCo, so `pip install metaworld` in a virtual environment of its own.
"""

import gymnasium
import metaworld

from rlkit import (
    MAMLTRPO,
    GaussianMLPPolicy,
    LinearFeatureBaseline,
    load_progress,
    make_env,
    run_experiment,
)


class MetaWorldTasks(gymnasium.Env):
    """One of Meta-World's envs and a list of its tasks. Here a task is an index into that list."""

    max_path_length = 500

    def __init__(self, env_class, tasks):
        self.env, self.tasks = env_class(), tasks
        self.set_task(0)  # the spaces depend on the task, and there is no reset without one
        self.observation_space, self.action_space = (
            self.env.observation_space,
            self.env.action_space,
        )

    def sample_tasks(self, n):
        return self.np_random.choice(len(self.tasks), n, replace=n > len(self.tasks)).tolist()

    def set_task(self, task):
        self.env.set_task(self.tasks[task])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # for sample_tasks; the task alone decides how an episode starts
        return self.env.reset()

    def step(self, action):
        return self.env.step(action)  # rlkit makes SuccessRate of info["success"]

    def close(self):
        self.env.close()


def experiment(variant):
    settings = dict(variant)
    name = settings.pop("name")
    ml1 = metaworld.ML1(name, seed=0)
    env = make_env(lambda: MetaWorldTasks(ml1.train_classes[name], ml1.train_tasks))
    held_out = make_env(lambda: MetaWorldTasks(ml1.test_classes[name], ml1.test_tasks))
    settings["eval_interval"] = settings["n_itr"]  # once, at the end
    policy = GaussianMLPPolicy(env.spec, hidden_sizes=(64, 64), normalize_obs=True)
    MAMLTRPO(env, policy, LinearFeatureBaseline(env.spec), eval_env=held_out, **settings).train()


# These sizes are for a first look. The benchmark has episodes of 500 steps, and millions of steps.
VARIANT = {
    "name": "reach-v3",
    "max_path_length": 100,
    "n_itr": 40,
    "meta_batch_size": 10,
    "paths_per_task": 4,
    "n_envs": 10,
    "inner_lr": 0.1,
    "inner_loss": "log_likelihood",
    "gae_lambda": 0.95,
    "step_size": 0.05,
    "eval_episodes": 10,
}


def main(variant):
    run = run_experiment(experiment, variant, "maml_metaworld", "ml1", seed=1, resume=True)
    last = {column: values[-1] for column, values in load_progress(run).items()}
    print(
        f"Success on training goals: {last['0SuccessRate']:.0%} before adapting, "
        f"{last['1SuccessRate']:.0%} after.\n"
        f"On held-out goals, after adapting: {last['EvalStochasticSuccessRate']:.0%}, and "
        f"{last['EvalSuccessRate']:.0%} without noise."
    )


if __name__ == "__main__":
    main(VARIANT)
