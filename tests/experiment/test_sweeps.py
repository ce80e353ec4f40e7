import json
import os
import resource
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest

from rlkit import VariantGenerator, load_progress, logger, run_experiment, run_sweep
from rlkit.cli.main import main
from rlkit.experiment.launcher import pack_launcher
from rlkit.experiment.sweep_processes import LocalProcess, RunRequest
from tests.helpers import files_of, is_alive, table, wait_for


def names(variants, seeds=None):
    return [run.name for run in run_sweep(print, variants, seeds, dry_run=True)]


def status(run):
    return json.loads((run / "metadata.json").read_text())["status"]


def test_names_are_readable_and_the_seed_varies_fastest(tmp_path):
    assert names({"rate": [0.1, 1e-5], "net": [{"sizes": (64, 32)}]}, [2, 1]) == [
        "net.sizes=64x32,rate=0.1,seed=2",
        "net.sizes=64x32,rate=0.1,seed=1",
        "net.sizes=64x32,rate=1e-05,seed=2",
        "net.sizes=64x32,rate=1e-05,seed=1",
    ]
    assert names(VariantGenerator().add("seed", [4, 5])) == ["seed=4", "seed=5"]
    assert not list(tmp_path.iterdir())


def test_a_name_outlasts_changes_to_the_grid_and_to_the_length():
    (name,) = names({"a": [1], "b": [2], "n_itr": [10]})
    assert name in names({"n_itr": [20], "b": [3, 2], "a": [1, 7]}, [1, 2])
    assert names({"n_itr": [1, 2]}) == ["n_itr=1,seed=1", "n_itr=2,seed=1"]


def test_any_text_gives_one_folder_of_its_own():
    texts = ["../up", "..", "a/b", "a b", "a_b", "$(x)", "\0", "é", "è", "x" * 300, "x" * 301]
    runs = run_sweep(print, [{text: text} for text in texts], log_dir="s", dry_run=True)
    assert len(set(runs)) == len(texts) and {run.parent for run in runs} == {Path("s").resolve()}
    assert all(len(run.name) < 200 and run.name[0] not in ".-" for run in runs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variants": {"a": 1}}, "must be a list"),
        ({"variants": [1]}, "a list of dicts"),
        ({"variants": []}, "no variants"),
        ({"variants": {"a": [1, 1]}}, "would share the directory a=1,seed=1"),
        ({"variants": {"a": [threading.Lock()]}}, "cannot be sent"),
        ({"variants": {"seed": [1]}, "seeds": [1]}, "not both"),
        ({"seeds": 3}, r"such as \[1, 2, 3\]"),
        ({"index": 2}, "entries are 0 to 1"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"backend": "slurm"}, "backend"),
    ],
)
def test_a_bad_argument_leaves_no_directory(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_sweep(print, **{"variants": {"a": [1, 2]}} | arguments)
    assert not list(tmp_path.iterdir())


def test_a_failure_spares_the_rest_and_a_second_call_resumes_only_that(capsys):
    def fn(variant):
        import numpy as np

        with open(f"{variant['kind']}.calls", "a") as calls:
            calls.write("x")
        for itr in range(3):
            if itr == 2 and variant["kind"] == "bad" and not Path("mended").exists():
                raise KeyError("broken")
            logger.record_tabular("Draw", np.random.random())
            logger.dump_tabular()

    def sweep():
        return run_sweep(fn, {"kind": ["bad", "good"]}, [7], log_dir="s", n_jobs=1)

    with pytest.raises(RuntimeError, match=r"1 of 2 runs failed.*kind=bad,seed=7/output\.log"):
        sweep()
    summary = capsys.readouterr().out
    assert "failed: KeyError: 'broken'" in summary and "1 failed, 1 finished" in summary
    assert "Traceback" in Path("s/kind=bad,seed=7/output.log").read_text()
    Path("mended").touch()
    bad, good = sweep()
    assert (Path("bad.calls").read_text(), Path("good.calls").read_text()) == ("xx", "x")
    assert table(bad) == table(good) == table(run_experiment(fn, {"kind": "alone"}, seed=7))


def test_only_another_length_gives_a_finished_run_more_to_do(capsys):
    def outcome(variant):
        run_sweep(print, [variant], log_dir="s", dry_run=True)
        return capsys.readouterr().out.rpartition(": 1 ")[2].strip()

    first = {"cap": float("nan"), "algo": {"n_itr": 2, "rate": 1}}
    moved = first | {"algo": {"rate": 1, "n_itr": 2, "max_restarts": 3}}
    (run,) = run_sweep(print, [first], log_dir="s", dry_run=True)
    run_experiment(len, first, log_dir=run, seed=1)
    assert run_experiment(pytest.fail, moved, log_dir=run, resume=True) == run
    assert outcome(moved) == "finished earlier"
    assert outcome(first | {"algo": {"n_itr": 3, "rate": 1}}) == "finished at another length"
    assert outcome(first | {"algo": {"n_itr": 2, "rate": "1"}}) == "finished with other settings"


def test_a_run_that_fills_the_disk_is_reported_so_and_leaves_no_process(capsys):
    def fn(variant):
        Path(f"{subprocess.Popen(['sleep', '60']).pid}.child").touch()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
        logger.log("No room for this")

    with pytest.raises(RuntimeError, match="1 of 1 runs failed"):
        run_sweep(fn, [{}])
    assert "lack of disk space" in capsys.readouterr().out
    (child,) = Path().glob("*.child")
    wait_for(lambda: not is_alive(int(child.stem)), seconds=20)


def test_runs_go_side_by_side_and_sigterm_interrupts_them_all():
    def fn(variant):
        Path(f"{subprocess.Popen(['sleep', '60']).pid}.begun").touch()
        time.sleep(3600)

    def preempt():
        try:
            wait_for(lambda: len(list(Path().glob("*.begun"))) == 2)
        finally:
            if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:  # or pytest itself would die
                os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=preempt).start()
    with pytest.raises(SystemExit):
        run_sweep(fn, {"a": [1, 2, 3]}, log_dir="s", n_jobs=2)
    assert [status(run) for run in Path("s").iterdir()] == ["interrupted"] * 2
    wait_for(lambda: not any(is_alive(int(f.stem)) for f in Path().glob("*.begun")), seconds=20)
    assert not psutil.Process().children()


def test_a_run_whose_sweep_has_died_is_interrupted_and_leaves_no_process():
    def fn(variant):
        Path(f"{subprocess.Popen(['sleep', '60']).pid}.child").touch()
        time.sleep(3600)

    process = LocalProcess(RunRequest(Path("run").resolve(), pack_launcher(fn, {}), {}))
    wait_for(lambda: any(Path().glob("*.child")))
    process._connection.close()  # all that a run sees of its parent's death
    process._process.wait(60)
    assert status(Path("run")) == "interrupted"
    wait_for(lambda: not is_alive(int(next(Path().glob("*.child")).stem)), seconds=20)


GRID = "trpo,vpg CartPole-v1 --vary policy-args.hidden_sizes [4] [5,6] --seeds 1 2 --batch-size 64"


def test_the_command_runs_one_index_as_train_would_and_then_skips_it(capsys):
    assert main(f"sweep {GRID} --n-itr 2 --index 3".split()) == 0
    (run,) = Path("data/sweep").iterdir()
    assert run.name == "algo=trpo,batch_size=64,env=CartPole-v1,policy_args.hidden_sizes=5x6,seed=2"
    alone = 'train trpo CartPole-v1 --policy-args {"hidden_sizes":[5,6]} --seed 2 --batch-size 64'
    assert main(f"{alone} --n-itr 2 --n-parallel 1 --log-dir alone".split()) == 0
    assert table(run) == table("alone") and len(load_progress(run)["Iteration"]) == 2
    before = files_of(run)
    assert main(f"sweep {GRID} --n-itr 2 --index 3".split()) == 0 and files_of(run) == before
    capsys.readouterr()
    assert main(f"sweep {GRID} --n-itr 3 --dry-run".split()) == 0
    assert "7 not started, 1 finished at another length" in capsys.readouterr().out


def test_the_commands_status_is_1_if_a_run_fails(capsys):
    Path("s").mkdir()
    Path("s/algo=trpo,env=CartPole-v1,seed=1").touch()
    assert main(["sweep", "trpo", "CartPole-v1", "--log-dir", "s"]) == 1
    assert "1 of 1 runs failed" in capsys.readouterr().err
