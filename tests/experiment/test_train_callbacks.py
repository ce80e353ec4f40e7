import pytest

import rlkit
from rlkit import load_progress, logger
from tests.experiment.quick import quick


class Counter:
    calls = 0

    def __call__(self, algo, itr, row):
        self.calls += 1
        logger.record_tabular("Calls", self.calls)
        return self.calls == 4


def test_the_callbacks_of_train_go_on_in_a_trusted_resume_and_may_stop_it():
    run_dir = quick(n_itr=2, callbacks=[Counter()])
    with pytest.raises(ValueError, match="--trusted"):
        rlkit.resume_experiment(run_dir, n_itr=9)
    rlkit.resume_experiment(run_dir, n_itr=3, trusted=True)
    quick(n_itr=9, callbacks=[Counter()], log_dir=run_dir, resume=True)
    assert load_progress(run_dir)["Calls"].tolist() == [1, 2, 3, 4]


def test_bad_callbacks_leave_no_directory(tmp_path):
    with pytest.raises(ValueError, match="list of functions"):
        quick(callbacks=Counter())
    with pytest.raises(ValueError, match="callbacks is for a sweep of rlkit"):
        rlkit.run_sweep(print, [{}], callbacks=[Counter()])
    assert not list(tmp_path.iterdir())
