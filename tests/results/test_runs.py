import json
from functools import partial
from pathlib import Path

import gymnasium
import pytest

from rlkit import TRPO, VPG, compare, load_runs, run_experiment
from rlkit.cli.main import main
from tests.helpers import Walk, python, small
from tests.results.made_up import write_run, write_seeds


def groups(*paths, **options):
    return [(r["panel"], r["group"], r["seeds"]) for r in compare(paths, **options).rows]


def test_runs_are_found_at_any_depth_once_each():
    write_run("data/a/b/c", [1], {"lr": 0.1}, status="failed")
    write_run("data/d", [2, 3])
    write_run("data/.ipynb_checkpoints/e", [4])
    Path("data/a/loop").symlink_to("..")
    first, second = load_runs(["data", "data/d", "data/d/progress.csv"])
    assert (first.path, first.variant["lr"], first.status) == (Path("data/a/b/c"), 0.1, "failed")
    assert (second.progress["AverageReturn"].tolist(), second.status) == ([2, 3], None)


@pytest.mark.parametrize("file", ["progress.csv", "variant.json"])
def test_an_unreadable_run_is_named_and_hides_no_other(file):
    write_seeds("data", [[1], [2]])
    Path("data/s0", file).write_bytes(b"\0{")
    with pytest.warns(UserWarning, match=f"left out data/s0/{file}"):
        assert [run.path.name for run in load_runs("data")] == ["s1"]
    with pytest.raises(ValueError, match=f"data/s0/{file}"):
        load_runs("data/s0")


def test_rllabs_and_garages_runs_are_read():
    for seed in (1, 2):
        rllab, garage = Path(f"rllab/{seed}"), Path(f"garage/{seed}")
        rllab.mkdir(parents=True)
        garage.mkdir(parents=True)
        (rllab / "progress.csv").write_text(f"AverageReturn,Iteration\r\n0,0\r\n{seed},1\r\n")
        params = {"seed": seed, "log_dir": str(rllab), "args_data": str(seed), "n_parallel": 4}
        (rllab / "params.json").write_text(json.dumps(params))
        (garage / "progress.csv").write_text(
            f"Evaluation/AverageReturn,TotalEnvSteps,Evaluation/Iteration\n{10 * seed},500,0\n"
        )
        (garage / "variant.json").write_text(json.dumps({"seed": seed}))
        (garage / "metadata.json").write_text('{"githash": "abc"}')
    assert [(row["final"], row["notes"]) for row in compare("rllab").rows] == [(1.5, "")]
    assert [(row["final"], row["steps"]) for row in compare("garage").rows] == [(15, 500)]
    assert sorted(row["final"] for row in compare(["rllab", "garage"]).rows) == [1.5, 15]


def test_labels_leave_out_what_follows_from_the_algorithm_and_the_env():
    for env, size in ("A", 1), ("B", 2):
        write_seeds(f"d/{env}/p", [[1], [2]], algo="ppo", env=env, batch=size, net={"width": 8})
        for step in (0.1, 1e-5):
            write_seeds(f"d/{env}/{step}", [[1]], algo="trpo", env=env, batch=3 * size, step=step)
    labels = [("ppo", 2), ("trpo, step=1e-05", 1), ("trpo, step=0.1", 1)]
    assert groups("d") == [(env, *label) for env in "AB" for label in labels]
    with pytest.warns(UserWarning, match="pools"):
        assert groups("d", group_by="algo", split_by=[]) == [("", "ppo", 4), ("", "trpo", 4)]
    assert groups("d", where={"env": "B", "step": ["0.00001", 7]}) == [("B", "trpo", 1)]
    assert groups("d", where={"net.width": 8}) == [("A", "ppo", 2), ("B", "ppo", 2)]


def test_a_label_shortens_a_nested_key_only_where_that_is_clear():
    for n in (1, 2):
        write_seeds(f"a/{n}", [[1]], policy={"width": n})
        write_seeds(f"b/{n}", [[1]], policy={"width": n}, baseline={"width": 1})
    assert [groups(folder)[0][1] for folder in "ab"] == ["width=1", "policy.width=1"]


def test_equal_variants_in_two_folders_are_pooled_only_if_their_seeds_differ():
    write_seeds("before", [[1], [2]], lr=1)
    write_seeds("after", [[3], [4]], lr=1)
    write_run("more/s2", [5], {"lr": 1.0, "seed": 2})
    assert groups("before", "after") == [("", "after", 2), ("", "before", 2)]
    assert groups("before", "more") == [("", "all", 3)]


def test_equal_numbers_in_a_list_are_one_value():
    write_run("d/0", [1], {"sizes": [64, [8, {"a": 1, "b": 2}]], "seed": 0})
    write_run("d/1", [1], {"sizes": [64.0, [8.0, {"b": 2.0, "a": 1}]], "seed": 1})
    write_run("d/2", [1], {"sizes": [64, 64], "seed": 0})
    assert [seeds for _, _, seeds in groups("d")] == [1, 2]
    assert len(load_runs("d", where={"sizes": "[64.0,64.0]"})) == 1


def test_launchers_without_a_variant_are_told_apart_by_their_algorithm():
    for seed, algo in enumerate((TRPO, VPG)):
        run_experiment(lambda _, algo=algo: small(algo, n_itr=1).train(), seed=seed)
    assert groups("data") == [("Walk", "TRPO", 1), ("Walk", "VPG", 1)]


def test_envs_from_nameless_functions_are_not_pooled():
    envs = (
        lambda: gymnasium.make("CartPole-v1"),
        partial(gymnasium.make, "Acrobot-v1"),
        lambda: Walk(),
    )
    for seed, env in enumerate(envs):
        run_experiment(lambda _, env=env: small(VPG, env, n_itr=1).train(), seed=seed)
    assert [panel for panel, *_ in groups("data")] == ["Acrobot-v1", "CartPole-v1", "Walk"]


def test_a_renamed_sorted_file_with_reworded_names_gives_the_same_result():
    Path("Run (2).CSV").write_text("TOTAL ENV STEPS;average return\n200;3,5\n300;2,5\n100;1\n")
    (row,) = compare("Run (2).CSV").rows
    assert (row["group"], row["final"], row["best"]) == ("Run (2).CSV", 2.5, 3.5)


def test_a_row_of_totals_is_not_taken_for_the_last_iteration():
    write_run("data", [1, 2, 3], Iteration=[0, 1, "Total"])
    with pytest.warns(UserWarning, match="line 4"), pytest.raises(ValueError, match="'Total'"):
        compare("data")


def test_maml_is_judged_after_its_last_adaptation_step():
    Path("progress.csv").write_text("Iteration,0AverageReturn,1AverageReturn\n0,-40,-11\n")
    assert compare(".").rows[0]["final"] == -11


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("plot data -y AvgReturn", "did you mean 'AverageReturn'?"),
        ("compare data -y Phase", "'Phase' holds text, such as 'warm'"),
        ("plot data --group-by stepsize", "did you mean 'step_size'?"),
        ("plot data --where step_size=5", "its values are 1"),
        ("plot data --confidence 95", "such as 0.95"),
        ("plot data -o a.jpg", "must end in .png or .svg or .pdf"),
        ("plot data -o data/progress.csv/a.png", "not a directory"),
        ("compare data -o data/progress.csv", "the name of a run's log"),
        ("compare data --aggregate", "an aggregate needs its env"),
        ("compare data --aggregate --statistic mean", "takes the interquartile mean"),
        ("compare data --references A=0,1", "add --aggregate"),
        ("compare data --aggregate --references A=5", "of the form CartPole-v1=0,500"),
        ("plot data --aggregate --references A=1,-1", "must be below"),
        ("plot data --aggregate --references A=0,inf", "must be a finite number"),
        ("plot data -y a b --aggregate --references A=0,1", "the scale of one column"),
        ("report nowhere -o a.html", "there is no nowhere"),
    ],
)
def test_a_mistake_gives_one_line_and_changes_no_file(command, message, capsys):
    write_run("data", [1], {"step_size": 1}, Phase=["warm"])
    before = {file: file.read_bytes() for file in Path().rglob("*.*")}
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {file: file.read_bytes() for file in Path().rglob("*.*")} == before


def test_reading_results_does_not_import_torch():
    script = (
        "import sys, rlkit.cli.report, rlkit.cli.plot; from rlkit.cli.main import main;"
        "print(main(['compare', sys.argv[1]]), 'torch' in sys.modules)"
    )
    write_run("data", [1])
    assert python("-c", script, "data").endswith("0 False\n")
