"""What a callback or a subclass holds is restored, named in a warning, or named in an error."""

import re
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from rlkit import VPG, VectorizedSampler, load_progress, logger, run_experiment
from tests.helpers import OwnGaussian, files_of, small, table
from tests.toy_envs import Walk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def run(n_itr, *callbacks, allow_changes=False, **arguments):
    def fn(variant):
        small(n_itr=n_itr, batch_size=9, **arguments).train([make() for make in callbacks])

    return run_experiment(fn, log_dir="run", seed=1, resume=True, allow_changes=allow_changes)


def counts():
    return load_progress("run")["Count"].tolist()


def count_in(seen, algo, itr, row):
    seen.append(itr)
    logger.record_tabular("Count", len(seen))


class Counter:
    def __init__(self):
        self.seen = []

    def __call__(self, algo, itr, row):
        count_in(self.seen, algo, itr, row)

    def count(self, algo, itr, row):
        self(algo, itr, row)


class Renamed(Counter):
    pass


class Slotted:
    __slots__ = ("n",)

    def __init__(self):
        self.n = 0

    def __call__(self, algo, itr, row):
        self.n += 1
        logger.record_tabular("Count", self.n)


def by_keyword():
    return partial(lambda algo, itr, row, seen: count_in(seen, algo, itr, row), seen=[])


RESTORED = {
    "object": Counter,
    "slots": Slotted,
    "bound method": lambda: Counter().count,
    "bound method with slots": lambda: Slotted().__call__,
    "partial": lambda: partial(count_in, []),
    "partial with a keyword": by_keyword,
    "partial of an object": lambda: partial(Counter()),
    "partial that holds slots": lambda: partial(Slotted.__call__, Slotted()),
}


@pytest.mark.parametrize("kind", RESTORED)
def test_a_callbacks_state_is_restored(kind):
    run(2, RESTORED[kind])
    run(4, RESTORED[kind])
    assert counts() == [1, 2, 3, 4]


def test_two_callbacks_of_one_class_keep_their_own_states():
    def ahead():
        counter = Counter()
        counter.seen += [0] * 10
        return counter

    run(1, Counter, ahead)
    run(2, Counter, ahead)
    assert counts() == [11, 12]


def test_partials_of_different_functions_keep_their_own_states_in_any_order():
    def other():
        return partial(lambda seen, *_: seen.extend([0] * 10), [])

    run(1, other, RESTORED["partial"])
    run(2, RESTORED["partial"], other)
    assert counts() == [1, 2]


@pytest.mark.parametrize("base", [dict, list, torch.optim.SGD, VectorizedSampler])
def test_the_attributes_that_a_subclass_adds_to_any_kind_of_object_are_restored(base):
    class Extended(base):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.seen, self.n = [], 0

    def make():
        parts = {
            torch.optim.SGD: [[torch.ones(1)]],
            VectorizedSampler: [Walk, small().policy, 4, 4],
        }
        return Extended(*parts.get(base, ()))

    def count(algo, itr, row):
        algo.held.seen.append(itr)
        algo.held.n += 1
        logger.record_tabular("Count", len(algo.held.seen) + algo.held.n)

    for n_itr in 1, 2:
        run(n_itr, lambda: count, algo=holding(held=make))
    assert counts() == [2, 4]


def test_an_attribute_that_training_deleted_stays_deleted():
    def use_up(algo, itr, row):
        logger.record_tabular("Count", vars(algo).pop("once", 0))

    for n_itr in 1, 2:
        run(n_itr, lambda: use_up, algo=holding(once=lambda: 1))
    assert counts() == [1, 0]


def closure():
    seen = []
    return lambda algo, itr, row: count_in(seen, algo, itr, row)


def with_default():
    return lambda algo, itr, row, seen=[]: count_in(seen, algo, itr, row)


everything_seen = []


def with_global():
    return lambda algo, itr, row: count_in(everything_seen, algo, itr, row)


def count_globally(*arguments):
    count_in(everything_seen, *arguments)


def through_a_helper():
    return lambda algo, itr, row: count_globally(algo, itr, row)


def with_class_attribute():
    class Shared:
        seen = []  # noqa: RUF012

        def __call__(self, algo, itr, row):
            count_in(self.seen, algo, itr, row)

    return Shared()


def with_generator():
    counter = Counter()
    counter.numbers = (n for n in range(9))
    return counter


def with_a_local_class():
    class Step:
        pass

    seen = []

    def count(algo, itr, row):
        seen.append(Step())
        logger.record_tabular("Count", sum(isinstance(step, Step) for step in seen))

    return count


def with_a_growing_tensor():
    grown = torch.zeros(0)

    def count(algo, itr, row):
        grown.data = torch.cat([grown, torch.ones(1)])
        logger.record_tabular("Count", grown.sum())

    return count


def with_a_number():
    n = 0

    def count(algo, itr, row):
        nonlocal n
        logger.record_tabular("Count", n := n + 1)

    return count


def with_an_attribute():
    def count(algo, itr, row):
        count.n = getattr(count, "n", 0) + 1
        logger.record_tabular("Count", count.n)

    return count


@pytest.mark.parametrize(
    "make",
    [
        *(closure, with_default, with_global, through_a_helper, with_class_attribute),
        *(
            with_a_number,
            with_an_attribute,
            with_a_local_class,
            with_a_growing_tensor,
            lambda: partial(closure()),
        ),
    ],
)
def test_the_variables_of_a_callbacks_code_are_restored(make):
    for n_itr in 1, 2, 4:
        everything_seen.clear()  # as in a new process
        run(n_itr, make)
    assert counts() == [1, 2, 3, 4]


def test_what_a_snapshot_cannot_hold_is_named_once_in_the_log():
    name = "callback Counter.numbers"
    with pytest.warns(UserWarning, match=re.escape(name)) as caught:
        run(3, with_generator)
    assert len(caught) == Path("run/debug.log").read_text().count(name) == 1


def test_a_hook_that_training_registers_is_named_in_a_warning():
    def hook(algo, itr, row):
        algo.policy.register_forward_hook(lambda *_: None)

    with pytest.warns(UserWarning, match=r"new hooks of self\.policy"):
        run(1, lambda: hook)


def test_a_large_array_that_a_closure_only_reads_is_not_stored():
    def reading():
        data = np.random.default_rng(0).random(500_000)
        return lambda algo, itr, row: logger.record_tabular("Count", data[itr])

    assert (run(1, reading) / "params.pt").stat().st_size < 200_000


def test_a_closure_that_holds_only_settings_may_be_given_others():
    def recording(value):
        return lambda: lambda algo, itr, row: logger.record_tabular("Count", value)

    run(1, recording(5))
    run(2, recording(7))
    assert counts() == [5, 7]


def test_a_callback_that_only_uses_the_launchers_classes_and_networks_gets_no_warning():
    class Record:
        scale = 2

    teacher = torch.nn.Linear(1, 1)

    def note(algo, itr, row):
        algo.record = Record()
        logger.record_tabular("Count", Record.scale * len(teacher(torch.ones(1))))

    run(3, lambda: note)
    assert counts() == [2, 2, 2]


@pytest.mark.parametrize("kind", ["object", "slots", "bound method", "partial"])
def test_a_removed_callback_is_named_in_a_warning(kind):
    run(1, RESTORED[kind])
    with pytest.warns(UserWarning, match=r"callback \S+ is no longer passed"):
        assert len(table(run(2))) == 3


def test_a_renamed_callback_is_refused_with_both_names():
    before = files_of(run(1, Counter))
    with pytest.raises(ValueError, match=r"callback Counter, but .* callback Renamed"):
        run(2, Renamed)
    assert files_of("run") == before


def holding(not_saved=(), **attributes):
    """A subclass that starts with these attributes."""

    def init_opt(self):
        VPG.init_opt(self)
        vars(self).update({name: make() for name, make in attributes.items()})

    return type("Holder", (VPG,), {"init_opt": init_opt, "not_saved": not_saved})


@pytest.mark.parametrize("make", [int, list, lambda: torch.nn.Linear(1, 1), Counter])
def test_a_saved_attribute_with_no_place_is_refused_until_it_is_listed_in_not_saved(make):
    before = files_of(run(1, algo=holding(old=make)))
    with pytest.raises(ValueError, match=r"holds self\.old, .* `not_saved`"):
        run(2, algo=holding(new=make))
    assert files_of("run") == before
    assert len(table(run(2, algo=holding(("old",), new=make)))) == 3


def test_saved_weights_with_no_place_are_refused_by_name():
    policy = OwnGaussian(Walk)
    policy.extra = torch.nn.Linear(1, 1)
    run(1, algo=VPG, policy=policy)
    with pytest.raises(ValueError, match=r"self\.policy\.extra"):
        run(2, algo=VPG, policy=OwnGaussian(Walk), allow_changes=True)


def test_weights_that_the_snapshot_lacks_are_refused_by_name():
    run(1, algo=VPG, policy=OwnGaussian(Walk))
    policy = OwnGaussian(Walk)
    policy.extra = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match=r"no self\.policy\.extra"):
        run(2, algo=VPG, policy=policy, allow_changes=True)


def test_an_allowed_change_takes_effect_and_what_training_changed_is_restored():
    def note(algo, itr, row):
        logger.record_tabular("Count", algo.discount + algo.gae_lambda)
        algo.gae_lambda /= 2

    run(1, lambda: note, discount=0.5, gae_lambda=1)
    run(2, lambda: note, discount=0.25, gae_lambda=1, allow_changes=True)
    run(3, lambda: note, discount=0.25, gae_lambda=1)
    assert counts() == [1.5, 0.75, 0.5]


def test_an_entry_of_state_dict_that_nothing_loads_is_refused_by_name():
    saving = holding()
    saving.state_dict = lambda self: VPG.state_dict(self) | {"mine": 1}
    run(1, algo=saving)
    with pytest.raises(ValueError, match="'mine'"):
        run(2, algo=holding())


def test_not_saved_leaves_an_attribute_as_the_launcher_made_it_without_a_warning():
    class Forgetting(Counter):
        not_saved = ("seen", "lock")

        def __init__(self):
            self.seen, self.lock = [], threading.Lock()

    run(2, Forgetting)
    run(4, Forgetting)
    assert counts() == [1, 2, 1, 2]
