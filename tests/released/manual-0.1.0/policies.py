import torch
from rlkit import TRPO, StochasticPolicy, ZeroBaseline, make_env

class BlackjackPolicy(StochasticPolicy):
    def __init__(self, env_spec):
        super().__init__(env_spec)
        self.table = torch.nn.Bilinear(32, 11, self.action_space.flat_dim)

    def forward(self, obs):
        hand, dealer, ace = self.observation_space.unflatten(obs)
        return torch.distributions.Categorical(logits=self.table(hand, dealer))

env = make_env("Blackjack-v1")
policy = BlackjackPolicy(env.spec)
TRPO(env, policy, ZeroBaseline(env.spec), n_itr=2, batch_size=500, max_path_length=20).train()
action, agent_info = policy.get_action((14, 10, 0), deterministic=True)

from rlkit import evaluate

class Lean:
    def get_actions(self, observations):
        return (observations[:, 2] + observations[:, 3] > 0).astype(int), {}

print(evaluate(Lean(), "CartPole-v1", n_episodes=3)["returns"])
