"""Every algorithm gives one CSV, on any number of workers and across a resume."""

from functools import partial

import pytest

from rlkit import MAMLPPO, MAMLTRPO, MAMLVPG, TNPG, TRPO, VPG, load_policy, run_experiment
from tests.helpers import assert_same, small, small_maml, table

CUT = {"whole_paths": False, "n_itr": 5}
META = {"n_itr": 5, "eval_interval": 2, "eval_episodes": 2}

BUILDERS = {
    "VPG": partial(small, VPG, **CUT),
    "TRPO": partial(small, TRPO, **CUT),
    "TNPG": partial(small, TNPG, **CUT),
    "MAMLTRPO": partial(small_maml, MAMLTRPO, optimizer_args={"subsample_factor": 0.5}, **META),
    "MAMLVPG": partial(small_maml, MAMLVPG, num_grad_updates=2, **META),
    "MAMLPPO": partial(small_maml, MAMLPPO, **META),
}


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", BUILDERS)
def test_neither_workers_nor_a_resume_change_a_digit(name):
    def run(log_dir, n_parallel, kill_at=None):
        def kill(algo, itr, row):
            if itr == kill_at:
                raise Killed

        settings = {"seed": 3, "n_parallel": n_parallel, "snapshot_gap": 2, "resume": True}
        return run_experiment(lambda v: BUILDERS[name]().train([kill]), log_dir=log_dir, **settings)

    with pytest.raises(Killed):
        run("parts", 3, kill_at=4)
    assert table(run("parts", 2)) == table(run("whole", 1)) and len(table("whole")) == 6
    assert_same(load_policy("parts").state_dict(), load_policy("whole").state_dict())
