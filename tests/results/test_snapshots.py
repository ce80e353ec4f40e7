import threading
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch

from rlkit import (
    TRPO,
    EnvSpec,
    LinearFeatureBaseline,
    MLPBaseline,
    MLPPolicy,
    evaluate,
    load_policy,
    load_snapshot,
    logger,
    normalize,
    run_experiment,
)
from tests.helpers import OwnGaussian, assert_same, python, sample, small
from tests.toy_envs import SPACES, Walk


def saved(**params):
    logger.set_snapshot_dir(".")
    logger.save_itr_params(0, params)
    return Path("params.pt")


def test_plain_data_comes_back_as_it_was_without_trust():
    value = {
        "arrays": [np.arange(6).reshape(2, 3).T, np.float32(1.5), np.array(["a", "bc"])],
        "more": [np.array([None, "hi"]), np.zeros((0, 2)), torch.ones(2, dtype=torch.bool)],
        (1, 2): (b"", b"x", {3}, deque([1], 4), 2**100, None),
        "__rlkit__": "pickle",
    }
    assert_same(load_snapshot(saved(value=value))["value"], value)


def test_a_loaded_policy_acts_the_same_in_a_new_process():
    algo = small(env=lambda: Walk(offset=100))
    run = run_experiment(lambda v: algo.train())
    action = f"rlkit.load_policy({str(run)!r}).get_action([99, 101], True)[0]"
    program = f"import rlkit; print({action}.tolist())"
    assert python("-c", program).strip() == str(algo.policy.get_action([99, 101], True)[0].tolist())
    loaded = load_policy(run)
    evaluate(loaded, algo.env, max_path_length=5)
    assert_same(loaded.state_dict(), algo.policy.state_dict())
    assert loaded.obs_stats.mean.min() > 90


def test_built_in_parts_are_stored_by_name_and_arguments():
    policy = MLPPolicy(EnvSpec(*[SPACES["nested"]] * 2), (4,), torch.nn.ReLU, normalize_obs=True)
    policy.obs_stats.frozen = True
    (path,) = sample(Walk, 1)
    baselines = [LinearFeatureBaseline(Walk), MLPBaseline(Walk)]
    for baseline in baselines:
        baseline.fit([path | {"returns": path["rewards"]}])
    file = saved(policy=policy, baselines=baselines, env=normalize("Pendulum-v1"))
    assert "rlkit." not in str(torch.load(file, weights_only=True))
    generator = torch.get_rng_state()
    loaded = load_snapshot(file)
    assert torch.equal(generator, torch.get_rng_state())
    assert loaded["policy"].env_spec == policy.env_spec and loaded["policy"].obs_stats.frozen
    assert list(loaded["policy"].action_space) == ["z", "a"]
    assert_same(loaded["policy"].state_dict(), policy.state_dict())
    for baseline, copy in zip(baselines, loaded["baselines"], strict=True):
        assert_same(copy.predict(path), baseline.predict(path))
    assert loaded["env"].build().action_space.high == 1


def test_a_users_objects_open_only_with_trust():
    class Marking:
        def __reduce__(self):
            return Path.touch, (Path("opened"),)

    file = saved(policy=OwnGaussian(Walk), other=Marking(), n=1)
    with pytest.raises(ValueError, match=r"OwnGaussian.*trusted=True"):
        load_policy(file)
    snapshot = load_snapshot(file)
    assert snapshot["n"] == 1 and "trusted=True" in repr(snapshot["other"])
    assert not Path("opened").exists()
    assert isinstance(load_snapshot(file, trusted=True)["policy"], OwnGaussian)
    assert Path("opened").exists()


def test_an_entry_that_cannot_be_stored_is_named_and_spares_the_others():
    with pytest.warns(UserWarning, match="'lock'"):
        assert load_snapshot(saved(lock=threading.Lock(), n=1)) == {"itr": 0, "n": 1}


def test_get_itr_snapshot_and_store_paths_add_entries():
    class Noting(TRPO):
        def get_itr_snapshot(self, itr, samples_data):
            return super().get_itr_snapshot(itr, samples_data) | {"n": len(samples_data["paths"])}

    snapshot = load_snapshot(run_experiment(lambda v: small(Noting, store_paths=True).train()))
    assert snapshot["n"] == len(snapshot["paths"]) > 0 and snapshot["itr"] == 2


@pytest.mark.parametrize("damage", ["cut", "flipped bit", "empty", "foreign", "newer"])
def test_a_damaged_or_newer_snapshot_gets_a_message(damage):
    file = saved(weights=np.full(100, 7, np.uint8))
    data = file.read_bytes()
    flipped = data.replace(b"\7" * 100, b"\7" * 99 + b"\6")
    file.write_bytes({"cut": data[:-99], "flipped bit": flipped, "empty": b""}.get(damage, data))
    if damage in ("foreign", "newer"):
        torch.save({"format_version": 99} if damage == "newer" else {"w": 1}, file)
    message = {"newer": "version 99.*upgrade", "foreign": "not written by rlkit"}
    with pytest.raises(ValueError, match=message.get(damage, "params.pt is damaged")):
        load_snapshot(file)
