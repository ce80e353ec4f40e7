import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlkit import EnvSpec, ReplayBuffer


@pytest.mark.parametrize("terminals", [[False, True, False], [[False], [False], [True]]])
def test_terminals_in_mid_path_or_in_a_column_are_refused(terminals):
    buffer = ReplayBuffer(EnvSpec(Box(0, 1, (1,)), Discrete(2)), 10, n_step=3, seed=0)
    path = {
        "observations": np.zeros((3, 1)),
        "actions": np.eye(2)[[0, 1, 0]],
        "rewards": np.ones(3),
        "terminals": np.array(terminals),
        "last_observation": np.zeros(1),
    }
    with pytest.raises(ValueError, match="only the last may be true"):
        buffer.add_paths([path])
    assert len(buffer) == 0
