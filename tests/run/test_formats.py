"""A run of each format version opens and resumes. A fixture is never written again."""

import shutil

import pytest

from rlkit import load_policy, load_progress, load_snapshot, resume_experiment
from tests.helpers import ROOT, table


# On another CPU model the running episodes need not replay to the same bits.
@pytest.mark.filterwarnings("ignore:.*did not replay")
def test_format_1_opens_and_resumes():
    run = shutil.copytree(ROOT / "tests/fixtures/format-1", "run")
    action, _ = load_policy(run).get_action([1, 0, 0.5], deterministic=True)
    assert action == pytest.approx(0.2009507, abs=1e-6)
    assert load_snapshot(run)["env"].spec.max_path_length == 200
    before = table(run)
    resume_experiment(run, n_itr=3)
    assert table(run)[:3] == before and load_policy(run).obs_stats.count == 48
    assert load_progress(run)["TotalEnvSteps"].tolist() == [16, 32, 48]


@pytest.mark.filterwarnings("ignore:.*did not replay", "error:.*replay buffer was not kept")
def test_format_1_with_a_replay_buffer_opens_and_resumes():
    run = shutil.copytree(ROOT / "tests/fixtures/format-1-replay", "run")
    values = load_policy(run).q_values([[1, 0, 0.5, 0]])
    assert values[0].tolist() == pytest.approx([0.0639, 0.1768], abs=1e-4)
    resume_experiment(run, n_itr=3)
    assert load_progress(run)["ReplaySize"].tolist() == [16, 32, 48]
