"""The state values of a Q policy."""

import torch

from rlkit.actors.base import state_dim_of
from rlkit.baselines.base import BatchedBaseline, Steps
from rlkit.baselines.neural import in_chunks
from rlkit.data.samples_data import as_tensor
from rlkit.envs.wrappers.masks import MASKED_LOGIT
from rlkit.networks.modules import evaluation_mode
from rlkit.networks.policies.q_policy import QPolicy
from rlkit.types import Array, Path


class GreedyValues(BatchedBaseline):
    """V(s) = the largest Q(s, a) of the allowed actions, or 0 if none is allowed."""

    def __init__(self, policy: QPolicy) -> None:
        self.policy, self.env_spec = policy, policy.env_spec

    def fit(self, paths: list[Path]) -> None:
        """Nothing: the algorithm trains the policy."""

    @torch.no_grad()
    def predict_steps(self, steps: Steps) -> Array:
        q_values = self.policy.q_values_of_steps
        with evaluation_mode(self.policy):
            if state_dim_of(self.policy):
                keys = "observations", "actions", "timesteps", "path_index", "agent_infos"
                q = q_values({key: steps[key] for key in keys if key in steps})
            else:
                observations = as_tensor(steps["observations"])
                q = in_chunks(lambda rows: q_values({"observations": rows}), observations)
        best = q.amax(1)
        return best.where(best != MASKED_LOGIT, 0)
