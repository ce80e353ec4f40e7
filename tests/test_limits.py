"""Every size has a limit, which is checked before anything is allocated."""

import inspect
import json
import re

import pytest

import rlkit
from rlkit.training.signature import parameters_of
from tests.helpers import python, write_script
from tests.toy_envs import Catch, Walk
from tests.toy_goals import Line

# These say how long something goes on, when, or which, and so cost no memory.
NOT_SIZES = {
    *("callbacks", "index", "seeds", "obs_indices", "action_indices", "first_seat"),
    *("n_itr", "n_timesteps", "max_path_length", "warmup_steps", "max_restarts", "seed", "itr"),
    *("policy_delay", "policy_steps", "validation_interval", "patience", "max_epochs", "horizon"),
    *("eval_interval", "inverse_interval", "target_interval", "interval", "snapshot_gap"),
    "episodes_in_trial",  # a spec only records it
    *("dropped_quantiles", "offline_updates"),
}
CAPPED = """
    import contextlib, io, json, resource, sys

    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    resource.setrlimit(resource.RLIMIT_CPU, (100, 100))
    from rlkit.cli.main import main

    results = []
    for command in json.loads(sys.argv[1]):
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            results.append((main(command.split()), errors.getvalue()))
    print(json.dumps(results))
"""


def test_the_commands_refuse_a_huge_size_in_one_line_under_a_cap_on_memory_and_time():
    ten = " ".join(map(str, range(1, 11)))
    axes = ("batch_size", "n_envs", "n_itr", "max_path_length", "n_epochs", "minibatch_size")
    commands = [
        "train trpo CartPole-v1 --n-envs 10000000",
        "train trpo CartPole-v1 --batch-size 1e12",
        "train trpo CartPole-v1 --n-parallel 5000",
        "train dqn CartPole-v1 --replay-capacity 1e12",
        'train ppo CartPole-v1 --policy-args {"hidden_sizes":[1000000,1000000]}',
        'train ppo CartPole-v1 --policy-args {"hidden_sizes":[100000,100000]}',
        "train maml-trpo rlkit/PointEnvRandGoal-v0 --meta-batch-size 1e5 --paths-per-task 1e5",
        "sweep ppo CartPole-v1 " + " ".join(f"--vary {axis} {ten}" for axis in axes),
    ]
    out = python(write_script(CAPPED), json.dumps(commands))
    for command, (status, errors) in zip(commands, json.loads(out.splitlines()[-1]), strict=True):
        assert status == 2 and re.fullmatch(r"rlkit: error: .*limit is [\d,]+\n", errors), command


def sizes_of(function):
    """Each argument that is a size, with a value that is far too large."""
    is_class = isinstance(function, type)
    parameters = parameters_of(function) if is_class else inspect.signature(function).parameters
    for name, parameter in parameters.items():
        annotation = str(parameter.annotation)
        if re.search(r"\bint\b", annotation) and name not in NOT_SIZES:
            yield name, [10**15] if re.match(r"[\w.]*Sequence", annotation) else 10**15


def least_arguments(name, function):
    pictures = re.search("Conv|Categorical|QPolicy|[DP]QN|OffPolicy", name)
    env = Catch if pictures else "rlkit/PointEnvRandGoal-v0"
    if name == "GaussianConvPolicy":
        env = rlkit.EnvSpec(Catch.observation_space, rlkit.PointEnvRandGoal().action_space)
        return {"env_spec": env}
    offered = {
        "env": env,
        "env_spec": env,
        "policy": (rlkit.MLPQPolicy if pictures else rlkit.MLPPolicy)(env, ()),
        "baseline": rlkit.MLPBaseline(env, ()),
        "demonstrations": rlkit.collect_demonstrations(Catch, rlkit.RandomPolicy(Catch), 1),
        "fn": print,
        "variants": [{}],
        "expert": rlkit.RandomPolicy(env),
        "algo": "trpo",
    } | dict.fromkeys(("batch_size", "capacity", "n_episodes", "interval"), 8)
    if name in ("SAC", "TD3", "DDPG", "TQC", "CrossQ", "IQL", "TD3BC"):
        offered["policy"] = rlkit.TanhGaussianMLPPolicy(env, ())
        offered["qf"] = rlkit.ContinuousMLPQFunction(env, ())
    if name == "TD7":
        offered["policy"], offered["qf"] = (
            kind(env, (2,), 2) for kind in (rlkit.TD7Policy, rlkit.TD7QFunction)
        )
    if name in ("METRPO", "MBMPO"):
        offered["dynamics"] = rlkit.DynamicsEnsemble(env, 1, ())
    if name == "HindsightReplay":
        offered["env"] = Line
    parameters = inspect.signature(function).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    required += ["algo", "env"] * (name == "train")
    return {name: offered.get(name, "run.gif") for name in required}


# Their minibatches are parts of a batch, however large they are asked to be.
SPLITTING = "PPO", "PQN", "NeuralBaseline", "MLPBaseline", "ConvBaseline", "DynamicsEnsemble"
SPLITS = {f"{name} minibatch_size" for name in SPLITTING}


def test_every_size_argument_has_a_limit():
    checked = set()
    for name in rlkit.__all__:
        if name.endswith("Polopt") or name in ("logger", "minibatches", "resume_experiment"):
            continue
        function = getattr(rlkit, name)
        for argument, huge in sizes_of(function):
            if (case := f"{name} {argument}") not in SPLITS:
                with pytest.raises(ValueError, match="limit is"):
                    function(**least_arguments(name, function) | {argument: huge})
                    pytest.fail(f"{case} has no limit")
                checked.add(case)
    assert {"DQN replay_capacity", "MLPPolicy hidden_sizes", "adapt n_tasks"} <= checked


def test_the_sizes_that_methods_take_have_limits():
    policy = rlkit.RandomPolicy(Walk)
    with rlkit.VectorizedSampler(Walk, policy, 4, 4) as sampler:
        (buffer := rlkit.ReplayBuffer(Walk, 10)).add_paths(sampler.obtain_samples())
        for call in (
            lambda n: sampler.obtain_samples(batch_size=n),
            lambda n: sampler.obtain_samples(n_paths=n),
            lambda n: sampler.obtain_samples(n_paths=[n]),
            lambda n: rlkit.VariantGenerator().add("a", range(n)),
            sampler.sample_tasks,
            buffer.sample,
        ):
            with pytest.raises(ValueError, match="limit is"):
                call(10**15)
