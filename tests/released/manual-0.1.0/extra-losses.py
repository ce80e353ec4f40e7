from rlkit import PPO, GaussianMLPPolicy, LossTerm, MLPBaseline, make_env

def effort(policy, batch):
    return policy.distribution(batch).mean.square().mean()

env = make_env("Pendulum-v1")
policy, baseline = GaussianMLPPolicy(env.spec, normalize_obs=True), MLPBaseline(env.spec)
short = {"n_itr": 2, "batch_size": 400, "n_epochs": 2}
PPO(env, policy, baseline, extra_losses=[LossTerm("Effort", effort, (0.1, 0))], **short).train()

from rlkit import ImitationLoss, collect_demonstrations

class Damper:
    def get_actions(self, observations):
        return -observations[:, 2:], {}

paths = collect_demonstrations(env, Damper(), n_episodes=10, noise=0.3)
imitation = ImitationLoss(paths, weight=(1, 0, 0.5))
imitation.pretrain(policy, n_epochs=3)
PPO(env, policy, baseline, extra_losses=[imitation], **short).train()

from rlkit import MirrorLoss

# Pendulum observes (cos, sin, velocity). In a mirror the last two and the torque change sign.
mirror = MirrorLoss([0, 1, 2], [0], obs_signs=[1, -1, -1], action_signs=[-1], weight=4)
PPO(env, policy, baseline, extra_losses=[mirror], **short).train()
