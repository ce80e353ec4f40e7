import numpy as np
import pytest

from rlkit import (
    minibatches,
)
from tests.helpers import Recorder, small
from tests.training.helpers import counting


@pytest.mark.parametrize("positive", [False, True])
def test_advantages_are_centred_and_may_be_shifted(positive):
    algo = counting(positive_adv=positive)
    algo.train()
    raw = np.array([1.75, 1.5, 1]) - [10, 12, 14]
    centred = (raw - raw.mean()) / raw.std()
    assert np.allclose(algo.seen[0]["advantages"], centred - positive * centred.min(), atol=1e-6)


def test_minibatches_cover_every_step_once_and_keep_rows_together():
    algo = small(Recorder, n_itr=1, whole_paths=False)
    algo.train()
    parts = list(minibatches(algo.seen[0], 25))
    assert [len(part["actions"]) for part in parts] == [25, 25, 10]
    pairs = [(p["rewards"].tolist(), p["env_infos"]["x"].tolist()) for p in [algo.seen[0], *parts]]
    whole, *pieces = (list(zip(*pair, strict=True)) for pair in pairs)
    assert sorted(whole) == sorted(step for piece in pieces for step in piece) != whole
