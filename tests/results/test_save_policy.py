import threading

import numpy as np
import pytest

from rlkit import MLPPolicy, evaluate, load_policy, normalize, run_experiment, save_policy
from rlkit.cli.main import main
from tests.helpers import OwnGaussian, assert_same, files_of, small
from tests.toy_envs import Walk


@pytest.fixture
def policy():
    policy = MLPPolicy("Pendulum-v1", (4,), normalize_obs=True)
    policy.obs_stats.update(np.random.random((5, 3)))
    return policy


def test_a_saved_policy_loads_and_evaluates_as_it_was(policy, capsys):
    file = save_policy(policy, "new/policy.pt")
    assert_same(load_policy(file).state_dict(), policy.state_dict())
    assert main(["eval", str(file)]) == 2
    assert "--env" in capsys.readouterr().err
    assert main(["eval", str(file), "--env", "Pendulum-v1", "--episodes", "1"]) == 0
    (expected,) = evaluate(policy, "Pendulum-v1", 1, seed=0)["returns"]
    assert f"return {expected:.6g} " in capsys.readouterr().out


def test_a_saved_policy_exports(policy):
    runtime = pytest.importorskip("onnxruntime")
    assert main(["export", str(save_policy(policy, "policy.pt")), "-o", "policy.onnx"]) == 0
    session, obs = runtime.InferenceSession("policy.onnx"), np.float32([[1, 0, 0.5]])
    actions = session.run(None, {session.get_inputs()[0].name: obs})[0]
    assert actions == pytest.approx(policy.get_actions(obs, deterministic=True)[0], abs=1e-6)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", [MLPPolicy, OwnGaussian])
def test_a_saved_policy_keeps_the_action_mapping_of_normalize(kind, capsys):
    policy = kind(env := normalize("Pendulum-v1"))
    file = str(save_policy(load_policy(save_policy(policy, "first.pt"), True), "policy.pt"))
    assert main(["eval", file, "--env", "Pendulum-v1", "--episodes", "1", "--trusted"]) == 0
    assert (
        f"return {evaluate(policy, env, 1, seed=0)['returns'][0]:.6g} " in capsys.readouterr().out
    )
    runtime = pytest.importorskip("onnxruntime")
    assert main(["export", file, "-o", "policy.onnx", "--trusted"]) == 0
    session, obs = runtime.InferenceSession("policy.onnx"), np.float32([[1, 0, 0.5]])
    actions = session.run(None, {session.get_inputs()[0].name: obs})[0]
    unit = policy.get_actions(obs, deterministic=True)[0].clip(-1, 1)
    assert actions == pytest.approx(2 * unit, abs=1e-6)


def test_a_saved_policy_of_a_users_class_needs_trust():
    file = save_policy(policy := OwnGaussian(Walk), "policy.pt")
    with pytest.raises(ValueError, match="trusted=True"):
        load_policy(file)
    assert_same(load_policy(file, trusted=True).state_dict(), policy.state_dict())


def test_save_policy_writes_nothing_if_it_refuses(policy):
    run = run_experiment(lambda _: small(n_itr=1).train(), log_dir="run")
    before, locked = files_of(run), OwnGaussian(Walk)
    locked.lock = threading.Lock()
    for arguments, message in [
        ((policy, run), "is a directory"),
        ((policy, run / "params.pt"), "resumes from"),
        ((run / "policy.pt", policy), "a policy and then a path"),
        ((locked, run / "policy.pt"), "cannot be saved"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_policy(*arguments)
    assert files_of(run) == before
