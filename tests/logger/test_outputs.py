import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlkit import load_progress, logger, run_experiment
from tests.helpers import small


def scalars(directory):
    reader = EventAccumulator(str(directory)).Reload()
    tags = reader.Tags()["scalars"]
    return {tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in tags}


def dump(**row):
    for key, value in row.items():
        logger.record_tabular(key, value)
    logger.dump_tabular()


def test_tensorboard_reads_the_numbers_of_each_row():
    logger.add_tensorboard_output("board")
    dump(a=1, b=float("nan"), c="text")
    dump(a=2.5, b=3)
    logger.remove_tensorboard_output("board")
    dump(a=9)
    assert scalars("board") == {"a": [(0, 1), (1, 2.5)], "b": [(1, 3)]}


def test_tensorboard_shows_each_row_of_a_resumed_run_once():
    def experiment(variant):
        def fail_once(algo, itr, row):
            if itr == 3 and failures:
                raise failures.pop()

        logger.add_tensorboard_output()
        small(n_itr=5).train([fail_once])

    failures, options = [KeyError()], {"log_dir": "run", "snapshot_gap": 4, "resume": True}
    with pytest.raises(KeyError):
        run_experiment(experiment, **options)
    assert len(scalars("run/tensorboard")["AverageReturn"]) == 3  # two more than the snapshot has
    columns = load_progress(run_experiment(experiment, **options))
    steps, values = zip(*scalars("run/tensorboard")["AverageReturn"], strict=True)
    assert list(steps) == columns["TotalEnvSteps"].tolist()
    assert values == pytest.approx(columns["AverageReturn"], rel=1e-6)


def test_a_row_is_in_tensorboards_file_as_soon_as_it_is_logged():
    def experiment(variant):
        logger.add_tensorboard_output()
        for value in range(3):
            dump(a=value)
            assert scalars("run/tensorboard")["a"][-1] == (value, value)

    before = set(threading.enumerate())
    run_experiment(experiment, log_dir="run")
    assert set(threading.enumerate()) <= before


def test_one_call_gives_each_later_run_its_own_tensorboard_directory():
    logger.add_tensorboard_output()
    for value in (1, 2):
        run = run_experiment(lambda variant: dump(**variant), {"a": value})
        assert scalars(run / "tensorboard") == {"a": [(0, value)]}


def test_a_function_gets_its_own_copy_of_each_row():
    rows = []
    for output in (dict.clear, rows.append, rows.append):
        logger.add_tabular_output(output)
    dump(a=1, b="x")
    logger.remove_tabular_output(rows.append)
    dump(a=2)
    assert rows == [{"a": 1, "b": "x"}]


def test_a_failing_output_does_not_cost_the_csv_its_row():
    logger.add_tabular_output(lambda row: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_experiment(lambda variant: dump(a=1), log_dir="run")
    assert load_progress("run") == {"a": 1}


def test_a_tilde_in_a_tabular_outputs_path_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    logger.add_tabular_output("~/table.csv")
    dump(a=1)
    logger.remove_tabular_output("~/table.csv")
    assert load_progress(tmp_path / "home/table.csv") == {"a": 1}
