from pathlib import Path

from rlkit import load_policy, load_progress
from rlkit.cli.main import main


def test_independent_dueling_dqns_train_resume_and_evaluate_with_tensorboard(capsys):
    sizes = "--n-itr 1 --batches-per-itr 2 --batch-size 20 --n-envs 1 --warmup-steps 20"
    flags = "--per-agent --dueling --prioritized --n-parallel 1 --log-dir run --tensorboard"
    assert main(f"train dqn classic/rps-v2 {sizes} {flags}".split()) == 0
    assert load_policy("run")["player_1"].value is not None
    assert main(["resume", "run", "--n-itr", "2", "--tensorboard"]) == 0
    assert load_progress("run")["TotalUpdates"].tolist() == [2, 6]
    assert len(list(Path("run/tensorboard").iterdir())) == 2
    assert main(["eval", "run"]) == 0
    assert "length 15" in capsys.readouterr().out
