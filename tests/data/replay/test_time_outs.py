"""A time-out whose last observation is unknown is left out, and the step before ends the sums."""

import numpy as np
import pytest

from rlkit import HindsightReplay, PathBatch, ReplayBuffer
from tests.data.replay.test_agreement import Reach, stored
from tests.data.replay.test_batches import vector_batch
from tests.data.replay.test_buffer import SPEC, path
from tests.data.replay.test_tensors import held

FORMS = {"dicts": list, "arrays": held, "tensors": lambda paths: held(paths, "cpu")}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def blind(frames, end, **arguments):
    """A path with a step from each of these frames, which lacks the one after the last step."""
    return path([*frames, frames[-1]], end, **arguments) | {"has_last_observation": False}


def steps_after(form, *batches):
    """The observation, the reward, the next observation and the discount of each step."""
    buffer = ReplayBuffer(SPEC, 20, n_step=3, discount=0.5)
    for paths in batches:
        buffer.add_paths(form(paths))
    steps = stored(buffer)
    assert len(buffer) == len(steps["rewards"]) and "has_last_observation" not in steps
    keys = "observations", "rewards", "next_observations", "discounts"
    return list(zip(*(steps[key].ravel().tolist() for key in keys), strict=True))


@every_form
def test_a_time_out_is_left_out_and_a_terminal_step_is_not(form):
    timed_out = blind([1, 2, 3], "truncated", rewards=[2, 4, 100])
    fell = blind([11, 12], "terminated", env=1, rewards=[2, 4]) | {"truncated": True}
    seen = path([21, 22], "truncated", env=2, rewards=[8])
    assert steps_after(form, [timed_out, fell, seen]) == [
        *[(1, 2 + 2, 3, 0.25), (2, 4, 3, 0.5)],
        *[(11, 2 + 2, 12, 0), (12, 4, 12, 0)],
        (21, 8, 22, 0.5),
    ]


@every_form
@pytest.mark.parametrize("cuts", [[], [1], [2], [1, 2], [1, 2, 3]], ids=str)
def test_the_step_before_it_may_have_come_in_an_earlier_batch(form, cuts):
    paths = [
        path([1, 2], rewards=[2]),
        path([2, 3], start=1, rewards=[4]),
        blind([3], "truncated", start=2, rewards=[100]),
        path([3, 7], rewards=[8]),  # the next episode begins with the same observation
    ]
    batches = [paths[a:b] for a, b in zip([0, *cuts], [*cuts, 4], strict=True)]
    assert steps_after(form, *batches, [path([7, 8], start=1, rewards=[16])]) == [
        *[(1, 2 + 2, 3, 0.25), (2, 4, 3, 0.5)],
        *[(3, 8 + 8, 8, 0.25), (7, 16, 8, 0.5)],
    ]


@every_form
def test_an_episode_of_one_time_out_leaves_no_step(form):
    batches = [blind([1], "truncated")], [blind([2], "truncated"), path([3, 4], env=1)]
    assert steps_after(form, *batches) == [(3, 1, 4, 0.5)]


@every_form
def test_whole_stacks_need_no_new_frame_where_it_is_unknown(form):
    buffer = ReplayBuffer(SPEC, 20, frame_stack=2)
    stacks = {"observations": np.float32([[1, 1], [1, 2]]), "last_observation": np.float32([1, 2])}
    ends = "truncated", "terminated"
    buffer.add_paths(form([blind([1, 2], end) | stacks for end in ends]))
    assert stored(buffer)["observations"].tolist() == [[1, 1], [1, 1], [1, 2]]
    assert stored(buffer)["terminals"].tolist() == [False, False, True]


@every_form
def test_hindsight_replay_leaves_a_time_out_out_and_refuses_a_terminal_step(form):
    whole = vector_batch(1, 0, PathBatch)[0]  # three steps, which end with a time-out
    whole |= {"env_infos": {}, "last_observation": whole["observations"][-1]}
    keys = "observations", "actions", "rewards", "terminals", "timesteps"
    first = whole | {key: whole[key][:2] for key in keys} | {"truncated": False}
    last = whole | {key: whole[key][2:] for key in keys} | {"has_last_observation": False}
    buffer = HindsightReplay(Reach, 20, seed=0)
    for each in first, last:
        buffer.add_paths(form([each]))
    assert set(np.rint(20 * buffer.sample(99)["next_observations"][:, 1])) == {1, 2}
    with pytest.raises(ValueError, match="goal that a terminal step achieved"):
        buffer.add_paths(form([last | {"terminals": np.array([True])}]))
