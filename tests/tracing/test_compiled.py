"""The compiled back end: its arithmetic, its cache, and the setting that chooses it."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import torch

from rlkit import (
    PPO,
    SAC,
    TRPO,
    ContinuousMLPQFunction,
    GradientStep,
    MLPBaseline,
    MLPPolicy,
    TanhGaussianMLPPolicy,
    load_progress,
    logger,
    make_env,
    resume_experiment,
    run_experiment,
    traceable,
    train,
)
from rlkit.run import compilers
from rlkit.tracing.native import products, second_core
from rlkit.tracing.native.cache import loaded
from rlkit.tracing.native.fusion import Formula
from rlkit.tracing.native.instructions import Instructions, formula_loop
from rlkit.tracing.program import Program
from tests.tracing.helpers import use_compiler


@pytest.mark.parametrize(("function", "ulps"), [("exp", 2), ("tanh", 3), ("log", 3), ("log1p", 5)])
@np.errstate(all="ignore")
def test_a_function_is_right_to_float32s_precision(function, ulps):
    rng, function = np.random.default_rng(0), getattr(np, function)
    edges = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 1e-30, 88.7, 88.8, -87.4, -103.9, -104]
    any_bits = rng.integers(2**32, size=100_000, dtype=np.uint32).view(np.float32)
    x = np.concatenate([edges, any_bits, rng.normal(0, 3, 100_000)]).astype(np.float32)
    result, exact = np.empty_like(x), function(x.astype(np.float64))
    Instructions([formula_loop(Formula(function, "float32", (0,)), result, x)])()
    rounded = exact.astype(np.float32)
    is_finite = np.isfinite(rounded)
    assert (abs(result - exact) <= ulps * np.spacing(abs(rounded)))[is_finite].all()
    np.testing.assert_array_equal(result[~is_finite], rounded[~is_finite])
    assert (np.signbit(result[:2]) == np.signbit(rounded[:2])).all()


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_product_is_numpys_for_any_shape_and_layout(in_blocks, monkeypatch):
    monkeypatch.setattr(products, "_has_direct_products", lambda: in_blocks)
    rng = np.random.default_rng(0)

    def matrix(n_rows, n_columns):
        wide = rng.normal(size=(2 * n_rows, 2 * n_columns))
        cut, transposed = wide[:n_rows, :n_columns], np.asfortranarray(wide[:n_rows, :n_columns])
        repeated = np.broadcast_to(wide[0, :n_columns], cut.shape)
        return [cut, cut.copy(), transposed, wide[::2, ::2], cut[::-1], repeated][rng.integers(6)]

    for _ in range(300):
        m, k, n = rng.choice([1, 2, 7, 90, 301], 3)
        x, y, out = matrix(m, k), matrix(k, n), np.full((m, n), np.nan)
        Instructions(products.product(out, x, y))()
        np.testing.assert_allclose(out, x @ y, atol=1e-10)


def test_a_large_product_has_the_same_bits_with_and_without_the_second_core(monkeypatch):
    x, y = np.random.default_rng(0).normal(size=(2, 300, 300)).astype(np.float32)
    results = []
    for n_cores in 1, 2:
        monkeypatch.setattr(second_core, "usable_cores", lambda n=n_cores: n)
        wait(second_core._serving)
        run = Instructions(products.product(out := np.empty_like(x), x, y.T))
        for _ in range(50):
            out.fill(np.nan)
            run()
            results.append(out.tobytes())
    assert len(set(results)) == 1 and second_core._serving
    np.testing.assert_allclose(out, x @ y.T, atol=1e-3)


def n_kernels():
    return len(loaded)


def test_other_sizes_and_numbers_need_no_other_kernels(monkeypatch):
    use_compiler(monkeypatch, "numba")
    net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    settings, counts = {}, []
    loss = traceable(lambda x: (settings["scale"] * net(x).log_softmax(1)).square().mean())
    step = GradientStep(loss, torch.optim.AdamW(net.parameters()), 1.0)
    loaded.clear()
    for n_rows in 50, 1, 2, 3, 7, 8, 9, 64, 1001, 9000:
        settings["scale"] = step.optimizer.param_groups[0]["weight_decay"] = 0.9 / n_rows
        step(torch.randn(n_rows, 3))
        assert step.traced
        counts.append(n_kernels())
        logger.dump_tabular()
    assert counts[0] > 0 and len(set(counts)) == 1


STEPS = """
import subprocess, sys, torch, rlkit
compilations = []
run = subprocess.run
subprocess.run = lambda *a, **k: compilations.extend(k.get("input", "")) or run(*a, **k)
def steps(_):
    w = torch.ones(3, requires_grad=True)
    step = rlkit.GradientStep(rlkit.traceable(lambda x: (x @ w).tanh().sum()), torch.optim.SGD([w]))
    print([step(torch.randn(5, 3)) for _ in range(3)], w.tolist(), step.traced)
rlkit.run_experiment(steps, seed=0, compiler="numba", console="none")
print(bool(compilations))
assert "numba" not in sys.modules
"""


def test_a_cache_that_is_cold_shared_damaged_or_unwritable_changes_no_result():
    def run(cache):
        """The result, and whether the run compiled."""
        env = os.environ | {"NUMBA_CACHE_DIR": str(Path(cache).resolve())}
        return subprocess.check_output(
            [sys.executable, "-c", STEPS], env=env, text=True
        ).splitlines()

    Path("file").touch()  # no folder can be made in it, not even by root
    with ThreadPoolExecutor() as pool:
        [(result, compiled), *others] = pool.map(run, ["file", "cache", "cache"])
    assert result.endswith("True") and compiled == "True"
    assert [other for other, _ in others] == [result] * 2 and run("cache") == [result, "False"]

    empty, flipped, swapped, whole, *_ = files = sorted(Path("cache/rlkit").iterdir())
    contents = [file.read_bytes() for file in files]
    empty.write_bytes(b"")
    flipped.write_bytes(contents[1][:200] + bytes([contents[1][200] ^ 1]) + contents[1][201:])
    swapped.write_bytes(whole.read_bytes())
    assert run("cache") == [result, "True"]
    assert run("cache") == [result, "False"]


def chosen(run):
    return json.loads((run / "metadata.json").read_text())["settings"]["compiler"]


def without_times(run):
    return {k: v.tobytes() for k, v in load_progress(run).items() if "Time" not in k}


def launcher(variant):
    env, length = make_env("Pendulum-v1"), {"n_itr": variant["n_itr"]}
    if variant["algo"] == "SAC":
        networks = TanhGaussianMLPPolicy(env, [8]), ContinuousMLPQFunction(env, [8])
        algo = SAC(env, *networks, batches_per_itr=2, warmup_steps=20, **length)
    else:
        networks = MLPPolicy(env, [8]), MLPBaseline(env, [8])
        kind = {"PPO": PPO, "TRPO": TRPO}[variant["algo"]]
        algo = kind(env, *networks, batch_size=150, n_envs=2, max_path_length=50, **length)
    algo.train([lambda algo, itr, row: itr == variant.get("stop")])


@pytest.mark.parametrize("algo", ["PPO", "TRPO", "SAC"])
def test_a_compiled_run_is_the_same_across_a_resume_and_on_two_workers(algo):
    variant = {"algo": algo, "n_itr": 4}
    whole = run_experiment(launcher, variant, seed=1, compiler="numba")
    cut = run_experiment(launcher, variant | {"n_itr": 2}, seed=1, compiler="numba", n_parallel=2)
    resume_experiment(cut, n_itr=4, trusted=True)
    assert without_times(cut) == without_times(whole) and chosen(cut) == "numba"


def test_auto_compiles_only_a_long_run_and_one_that_is_made_longer_keeps_its_choice():
    loaded.clear()
    short = run_experiment(launcher, {"algo": "PPO", "n_itr": 1, "stop": 1}, seed=1)
    resume_experiment(short, n_itr=10**6, trusted=True)
    assert chosen(short) == "numpy" and not n_kernels()
    long = run_experiment(launcher, {"algo": "PPO", "n_itr": 10**6, "stop": 0}, seed=1)
    assert chosen(long) == "numba" and n_kernels()


def test_without_the_extra_auto_is_numpy_and_numba_names_the_extra(monkeypatch):
    monkeypatch.setattr(compilers, "find_spec", lambda name: None)
    monkeypatch.setitem(sys.modules, "numba", None)
    variant = {"algo": "PPO", "n_itr": 10**6, "stop": 0}
    assert chosen(run_experiment(launcher, variant)) == "numpy"
    with pytest.raises(ValueError, match="extra 'fast'"):
        run_experiment(launcher, variant, log_dir="refused", compiler="numba")
    assert not Path("refused").exists()


def test_a_compiled_run_says_how_to_resume_it_without_the_extra(monkeypatch):
    run = run_experiment(launcher, {"algo": "PPO", "n_itr": 1}, seed=1, compiler="numba")
    monkeypatch.setattr(compilers, "find_spec", lambda name: None)
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(ValueError, match="compiler to numpy"):
        resume_experiment(run, n_itr=2, trusted=True)
    resume_experiment(run, n_itr=2, trusted=True, compiler="numpy")
    assert load_progress(run)["Iteration"].tolist() == [0, 1] and chosen(run) == "numpy"


def test_a_run_is_repeated_with_its_compiler():
    run = train("vpg", "CartPole-v1", n_itr=1, batch_size=64, n_parallel=1, compiler="none")
    assert chosen(train(config=run, n_parallel=1)) == "none"


def test_none_builds_no_program_and_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setattr(Program, "__init__", None)
    run = train("trpo", "CartPole-v1", n_itr=1, batch_size=64, n_parallel=1, compiler="none")
    assert chosen(run) == "none"
    with pytest.raises(ValueError, match="compiler must be one of auto, numba, numpy, none"):
        train("trpo", "CartPole-v1", compiler="jax")
