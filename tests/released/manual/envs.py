import gymnasium
import numpy as np
from gymnasium import spaces
from rlkit import evaluate, load_policy, train

class Aim(gymnasium.Env):
    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (8, 8, 3), np.uint8), wind=spaces.Box(-20, 20, (1,))
    )
    action_space = spaces.Box(100, 200, (1,))

    def observe(self):
        self.column, self.wind = self.np_random.integers(8), self.np_random.uniform(-20, 20)
        camera = np.zeros((8, 8, 3), np.uint8)
        camera[:, self.column] = 255
        return {"camera": camera, "wind": np.float32([self.wind])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        miss = action[0] + self.wind - (115 + 10 * self.column)
        return self.observe(), -abs(miss), False, False, {}

gymnasium.register("Aim-v0", Aim, max_episode_steps=10)
run = train("ppo", "Aim-v0", n_itr=2, batch_size=256, n_parallel=1)
print(evaluate(load_policy(run), "Aim-v0")["returns"].mean())

from rlkit import GaussianConvPolicy, make_env

env = make_env("Aim-v0", read_as={"camera": "channels_first"})
policy = GaussianConvPolicy(env.spec, normalize_obs=True, normalize_actions=True)

from rlkit import CategoricalMLPPolicy, with_action_mask

taxi = with_action_mask("Taxi-v4")
policy = CategoricalMLPPolicy(taxi.spec)
state, info = gymnasium.make("Taxi-v4").reset(seed=0)
action, _ = policy.get_action({"observation": state, "action_mask": info["action_mask"]})
assert info["action_mask"][action]

from rlkit import RandomPolicy

print(evaluate(RandomPolicy("Blackjack-v1"), "Blackjack-v1", n_episodes=100)["returns"].mean())

from rlkit import PPO, CategoricalMLPPolicy, MLPBaseline, evaluate, make_vec_env

env = make_vec_env("CartPole-v1")
policy, baseline = CategoricalMLPPolicy(env.spec), MLPBaseline(env.spec)
PPO(env, policy, baseline, n_envs=64, batch_size=2048, whole_paths=False, n_itr=2).train()
print(evaluate(policy, env)["returns"].mean())
