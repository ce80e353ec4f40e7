from rlkit import (
    load_progress,
    run_experiment,
)
from tests.helpers import (
    FixedBaseline,
    Recorder,
    small,
    table,
)
from tests.toy_envs import Count


def counting(algo=Recorder, env=Count, **arguments):
    defaults = {"baseline": FixedBaseline(), "discount": 0.5, "batch_size": 3, "n_envs": 1}
    return small(algo, env, **defaults | {"n_itr": 1} | arguments)


def run(name, n_itr, make, *callbacks):
    return run_experiment(
        lambda _: make(n_itr=n_itr).train(callbacks), log_dir=name, seed=1, resume=True
    )


def resumed_exactly(make, *callbacks):
    """The columns of a run of five iterations, which two resumes do not change."""
    for n_itr in (2, 3, 5):
        run("parts", n_itr, make, *callbacks)
    assert table("parts") == table(run("whole", 5, make, *callbacks))
    return load_progress("whole")


def cut(env, **arguments):
    arguments = {"env": env, "whole_paths": False, "batch_size": 12} | arguments
    return lambda n_itr: small(n_itr=n_itr, **arguments)
