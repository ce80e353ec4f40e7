"""A `PathBatch` is arrays, and a list of dicts for whoever asks."""

import copy
import operator
import pickle
import random

import numpy as np
import pytest
import torch

from rlkit import PathBatch
from tests.helpers import assert_same


def made(kind=np.array):
    """Three paths of 2, 1 and 3 steps. Step i observes (i, 10 i), and earns i."""
    steps = np.arange(6)
    columns = {
        "observations": kind(np.float32([steps, 10 * steps]).T),
        "rewards": kind(steps * 1.0),
        "terminals": kind(steps == 1),
        "env_infos": {"deep": {"twice": kind(2 * steps)}},
    }
    endings = {
        "truncated": np.array([False, True, False]),
        "last_observation": kind(np.float32([[-1, -1], [-2, -2], [-3, -3]])),
        "env_index": np.array([0, 0, 1]),
    }
    return PathBatch.from_arrays(columns, np.array([2, 1, 3]), endings)


def rewards_of(paths):
    return [path["rewards"].tolist() for path in paths]


def arrays_of(batch):
    names = "lengths", "terminated", "truncated", "last_observations", "env_indices", "path_index"
    return [dict(batch.steps), *(getattr(batch, name) for name in names)]


def test_the_arrays_are_read_without_making_a_dict(monkeypatch):
    monkeypatch.delattr(PathBatch, "_cut")
    batch = PathBatch.join([made(), made()]).split([3, 3])[1].with_steps(costs=np.ones(6))
    assert len(batch) == 3 and batch.n_steps == 6 and batch.lengths.tolist() == [2, 1, 3]
    assert batch.terminated.tolist() == [True, False, False] and batch.steps["costs"].sum() == 6
    assert batch.truncated.tolist() == [False, True, False]
    assert batch.next_rows("observations")[:, 0].tolist() == [1, -1, -2, 4, 5, -3]
    assert pickle.loads(pickle.dumps(batch)).env_indices.tolist() == [0, 0, 1]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_the_dicts_are_numpys_whatever_the_arrays_are(kind):
    batch = made(kind)
    assert type(batch.lengths) is type(batch.truncated) is type(kind([0]))
    expected = {
        "observations": np.float32([[2, 20]]),
        "rewards": np.array([2.0]),
        "terminals": np.array([False]),
        "env_infos": {"deep": {"twice": np.array([4])}},
        "truncated": True,
        "last_observation": np.float32([-2, -2]),
        "env_index": 0,
    }
    assert_same(batch[1], expected)


def test_the_arrays_are_the_same_when_they_are_joined_from_the_dicts():
    assert_same(arrays_of(PathBatch.from_paths(list(made()))), arrays_of(made()))


def test_the_arrays_show_every_edit_of_the_dicts():
    batch = made()
    first = batch[0]
    assert batch.steps["rewards"].tolist() == [0, 1, 2, 3, 4, 5]
    first["rewards"] += 10
    batch[2]["rewards"] = [7, 8, 9]
    del batch[1]
    batch.sort(key=lambda path: -len(path["rewards"]))
    assert batch.steps["rewards"].tolist() == [7, 8, 9, 10, 11]
    assert batch.env_indices.tolist() == [1, 0]
    first["mine"] = np.ones(2)
    assert "mine" not in batch.steps  # until every path has it
    batch[0]["mine"] = torch.zeros(3)
    assert batch.steps["mine"].tolist() == [0, 0, 0, 1, 1]
    batch.add_steps(added=np.arange(5))
    assert first["added"].tolist() == [3, 4]


@pytest.mark.parametrize("has_dicts", [False, True])
def test_the_steps_cannot_be_written_to(has_dicts):
    batch = PathBatch(made()) if has_dicts else made()
    with pytest.raises(TypeError):
        batch.steps["rewards"] = np.zeros(6)
    for array in batch.steps["rewards"], batch.steps["env_infos"]["deep"]["twice"]:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    batch[0]["rewards"][0] = 1


USES = {
    "slice": lambda paths: paths[::-2],
    "add": lambda paths: paths + paths[:1],
    "add to a list": lambda paths: [] + paths,  # noqa: RUF005
    "sum": lambda paths: sum([paths, made()], []),  # noqa: RUF017
    "unpack": lambda paths: [*paths],
    "reversed": lambda paths: list(reversed(paths)),
    "sorted": lambda paths: sorted(paths, key=lambda path: len(path["rewards"])),
    "times": lambda paths: 2 * paths,
    "sample": lambda paths: random.Random(0).sample(paths, 2),
    "array": np.array,
    "append": lambda paths: paths.append(made()[0]) or paths,
    "extend": lambda paths: paths.extend(made()) or paths,
    "extend a list": lambda paths: (plain := []).extend(paths) or plain,
    "pop": lambda paths: [paths.pop(), *paths],
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda paths: pickle.loads(pickle.dumps(paths)),
}


@pytest.mark.parametrize("use", USES)
def test_it_behaves_as_the_list_of_its_dicts(use):
    expected = rewards_of(USES[use](list(made())))
    assert rewards_of(USES[use](made())) == expected
    assert rewards_of(USES[use](PathBatch(made()))) == expected


def test_adding_a_batch_to_a_list_in_place_extends_that_list():
    kept = alias = []
    alias += made()
    assert alias is kept and rewards_of(kept) == [[0, 1], [2], [3, 4, 5]]


def test_a_copy_shares_the_dicts_and_a_deep_copy_does_not():
    batch = made()
    deep, shallow = copy.deepcopy(batch), batch.copy()
    batch[0]["rewards"][:] = 9
    assert shallow[0] is batch[0] and rewards_of(deep)[0] == [0, 1]


def test_paths_that_lack_old_log_prob_have_nan_beside_those_that_have_it():
    mixed = made()[:1] + made().with_steps(old_log_prob=-np.ones(6))[1:2]
    np.testing.assert_array_equal(mixed.steps["old_log_prob"], [np.nan, np.nan, -1])


def test_one_path_is_no_batch():
    with pytest.raises(ValueError, match="a list of paths, not a dict"):
        PathBatch.from_paths(made()[0])


def test_added_steps_need_a_row_for_each_step_and_are_no_view_of_another_key():
    paths = made()
    with pytest.raises(ValueError, match="'weights' needs a row for each of 6 steps"):
        paths.add_steps(weights=np.ones(3))
    paths.add_steps(raw=paths.steps["rewards"])
    paths[2]["rewards"] *= 0
    assert paths[2]["raw"].tolist() == [3, 4, 5]


def test_probabilities_of_another_length_are_refused_and_not_taken_for_missing():
    paths = made()
    paths[2]["old_log_prob"] = np.zeros(4)
    with pytest.raises(ValueError, match="a path of 3 steps needs 3 rows of 'old_log_prob'"):
        dict(paths.steps)


def test_a_path_without_infos_leaves_the_others_theirs():
    paths = made()
    del paths[0]["env_infos"]
    np.testing.assert_equal(paths.steps["env_infos"]["deep"]["twice"], [np.nan] * 2 + [4, 6, 8, 10])


def test_operator_concat_loses_no_path_silently():
    assert rewards_of(operator.concat(made(), [])) == rewards_of(operator.add([], made()))
    joined = operator.concat([], made())
    assert len(joined) == 3
    for use in rewards_of, lambda paths: PathBatch(paths).steps, copy.deepcopy:
        with pytest.raises(ValueError, match="use \\+"):
            use(joined)
