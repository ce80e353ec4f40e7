"""Outputs that were added before a sweep get what its runs log."""

import threading
import time
from pathlib import Path

import pytest

from rlkit import load_progress, logger, run_sweep
from tests.logger.test_outputs import scalars


def test_each_kind_of_output_gets_the_rows_of_every_run_while_it_runs():
    def experiment(variant):
        for itr in range(2):
            logger.record_tabular("Sum", variant["a"] + itr)
            logger.record_tabular("Id", "007")
            logger.dump_tabular()
            deadline = time.monotonic() + 20
            while not Path(f"got {variant['a'] + itr}").exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
        logger.log(f"the end of {variant['a']}")

    def output(row, lock=threading.Lock()):  # noqa: B008  (so that it cannot be pickled)
        rows.append((logger.get_snapshot_dir(), row))
        Path(f"got {row['Sum']}").touch()

    rows = []
    logger.add_tabular_output(output)
    logger.add_tabular_output("all.csv")
    logger.add_text_output("all.log")
    logger.add_tensorboard_output()
    first, second = run_sweep(experiment, {"a": [10, 20]}, n_jobs=2)
    sums = [(first, 10), (first, 11), (second, 20), (second, 21)]
    assert sorted(rows, key=lambda r: r[1]["Sum"]) == [
        (d, {"Sum": n, "Id": "007"}) for d, n in sums
    ]
    assert sorted(load_progress("all.csv")["Sum"]) == [10, 11, 20, 21]
    assert [Path("all.log").read_text().count(f"the end of {a}") for a in (10, 20)] == [1, 1]
    assert scalars(second / "tensorboard") == {"Sum": [(0, 20), (1, 21)]}
    assert not list(Path("data").rglob(".relay*"))


def test_an_error_in_an_output_ends_the_sweep_and_its_runs():
    def experiment(variant):
        logger.record_tabular("a", 1)
        logger.dump_tabular()
        time.sleep(60)

    logger.add_tabular_output(lambda row: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_sweep(experiment, [{}], log_dir="sweep")
    (run,) = Path("sweep").iterdir()
    assert '"interrupted"' in (run / "metadata.json").read_text() and not list(run.glob(".relay*"))
