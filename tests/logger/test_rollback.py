"""After a resume from an earlier snapshot, every file agrees with it, and nothing is destroyed."""

import shutil
from pathlib import Path

import pytest

from rlkit import load_policy, load_progress, load_snapshot, logger, run_experiment
from tests.helpers import assert_same, small, small_dqn, table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RETURNS = [1.0, 3.0, 2.0, 4.0, 6.0, 5.0, 7.0]


class Kill(BaseException):
    pass


@pytest.fixture(autouse=True)
def scripted_returns(monkeypatch):
    """The evaluation of iteration N gives RETURNS[N]."""

    def evaluate(self, algo, itr):
        logger.record_tabular("EvalAverageReturn", RETURNS[itr])
        return RETURNS[itr]

    monkeypatch.setattr("rlkit.training.evaluation.Evaluator.evaluate", evaluate)


def run(n_itr, mode="all", gap=1, make=small, name="run", callbacks=()):
    def fn(variant):
        make(n_itr=n_itr, eval_interval=1).train(callbacks)

    options = {"snapshot_mode": mode, "snapshot_gap": gap}
    return run_experiment(fn, log_dir=name, seed=1, resume=True, **options)


def go_back(itr):
    shutil.copy(f"run/itr_{itr}.pt", "run/params.pt")


def names(pattern):
    return sorted(file.name for file in Path("run").glob(pattern))


def assert_best_is(itr):
    best = load_snapshot("run/best.pt")
    assert (best["itr"], best["eval_return"]) == (itr, RETURNS[itr])
    expected = load_policy(run(itr + 1, "last", name=f"until {itr}"))
    assert_same(best["policy"].state_dict(), expected.state_dict())


def kill_before(patch, method, is_due):
    original = getattr(Path, method)

    def dying(path, target):
        if is_due(Path(target)):
            raise Kill
        return original(path, target)

    patch.setattr(Path, method, dying)


@pytest.mark.parametrize(
    ("mode", "gap", "steps"),
    [("all", 1, [(5, 4), (2, 1), (0, 0)]), ("gap", 2, [(4, 4), (2, 1)]), ("gap", 5, [(5, 4)])],
)
def test_best_pt_is_the_best_of_the_rows_that_stand(mode, gap, steps):
    run(7, mode, gap)
    for itr, best in steps:
        go_back(itr)
        run(itr + 1, mode, gap)
        assert_best_is(best)


def test_best_pt_is_made_from_a_kept_snapshot_if_its_earlier_versions_are_gone():
    run(5)
    for name in names("best_before_*"):
        Path("run", name).unlink()
    go_back(2)
    run(3)
    assert_best_is(1)


def test_what_came_later_is_set_aside_and_can_be_put_back():
    run(5)
    Path("run/videos").mkdir()
    for name in ("itr_2.mp4", "itr_4.gif"):
        Path("run/videos", name).touch()
    later = {name: Path("run", name).read_bytes() for name in ("itr_3.pt", "itr_4.pt", "best.pt")}
    go_back(2)
    run(3)
    assert names("itr_*") == ["itr_0.pt", "itr_1.pt", "itr_2.pt"]
    assert names("videos/*") == ["itr_2.mp4"] and names("dropped_1/videos/*") == ["itr_4.gif"]
    assert later == {name: Path("run/dropped_1", name).read_bytes() for name in later}
    assert load_progress("run/dropped_rows_1.csv")["Iteration"].tolist() == [3, 4]

    shutil.copy("run/dropped_1/itr_4.pt", "run/params.pt")
    with pytest.raises(ValueError, match=r"put back the rows\.jsonl"):
        run(6)
    shutil.copytree("run/dropped_1", "run", dirs_exist_ok=True)
    assert table(run(6)) == table(run(6, name="whole"))
    assert_best_is(4)


@pytest.mark.parametrize(("gap", "n_saved", "best"), [(1, 3, 1), (3, 1, 0)])
def test_a_kill_between_best_pt_and_params_pt_leaves_no_later_best(gap, n_saved, best, monkeypatch):
    def is_due(file):
        return file.name == "params.pt" and load_snapshot("run/best.pt")["itr"] == 3

    with monkeypatch.context() as patch, pytest.raises(Kill):
        kill_before(patch, "replace", is_due)
        run(5, "last", gap)
    run(n_saved, "last", gap)
    assert_best_is(best)
    assert load_snapshot("run/dropped_1/best.pt")["itr"] == 3


def test_a_kill_between_the_first_kept_snapshot_and_params_pt_is_resumed(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Kill):
        kill_before(patch, "replace", lambda file: file.name == "params.pt")
        run(2)
    assert table(run(2)) == table(run(2, name="whole"))


@pytest.mark.parametrize(
    ("method", "name"),
    [
        *(("rename", name) for name in ("itr_4.pt", "best_before_4.pt", "best_before_3.pt")),
        *(("replace", name) for name in ("best.pt", "progress.csv", "rows.jsonl")),
    ],
)
def test_going_back_is_finished_after_a_kill_on_the_way(method, name, monkeypatch):
    before = table(run(5))
    go_back(2)
    with monkeypatch.context() as patch, pytest.raises(Kill):
        kill_before(patch, method, lambda file: file.name == name)
        run(3)
    assert table(run(3)) == before[:4] and len(names("itr_*")) == 3 and not names("edited*")
    assert_best_is(1)
    assert 4 in [load_snapshot(file)["itr"] for file in Path("run").glob("dropped_*/best.pt")]


@pytest.mark.parametrize(("mode", "gap"), [("all", 1), ("gap", 2)])
def test_an_off_policy_run_goes_back_exactly_and_later_snapshots_keep_their_steps(mode, gap):
    run(4, mode, gap, small_dqn)  # a second attempt must spare the first one's files too
    whole, files = table(run(7, mode, gap, small_dqn)), set(names("replay/*"))
    go_back(2)
    assert table(run(7, mode, gap, small_dqn)) == whole and files < set(names("replay/*"))


def test_a_finished_loop_of_a_users_own_goes_back_too():
    def loop(variant):
        first = load_snapshot("run")["itr"] + 1 if Path("run/params.pt").exists() else 0
        for itr in range(first, 3):
            logger.record_tabular("First", first)
            logger.dump_tabular()
            logger.save_itr_params(itr, {})

    run_experiment(loop, log_dir="run", snapshot_mode="all")
    go_back(0)
    run_experiment(loop, log_dir="run", snapshot_mode="all", resume=True)
    assert load_progress("run")["First"].tolist() == [0, 1, 1]
    assert names("dropped_1/*.pt") == ["itr_1.pt", "itr_2.pt"]


def test_deleting_kept_snapshots_frees_their_steps():
    def delete(algo, itr, row):
        if itr == 6:
            for name in names("itr_*"):
                Path("run", name).unlink()

    run(7, make=small_dqn, callbacks=[delete])
    assert len(names("replay/*")) == 3  # 70 steps, in files of 24


@pytest.mark.parametrize("gap", [1, 3])
def test_the_default_mode_keeps_no_history(gap):
    def count(algo, itr, row):
        assert len(names("best*")) <= 2

    run(7, "last", gap, small_dqn, callbacks=[count])
    assert names("*.pt") == ["best.pt", "params.pt"] and len(names("replay/*")) <= 3
