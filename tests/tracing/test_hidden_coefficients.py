"""However a coefficient is held, a change of it reaches the next step and the next action."""

import array
import builtins
import contextlib
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import importlib
import io
import math
import multiprocessing
import operator
import os
import queue
import random
import sys
import threading
import types
import weakref
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from rlkit import GradientStep, StochasticPolicy, logger, traceable
from tests.toy_envs import Walk
from tests.tracing.helpers import refusals

# A holder takes a value, and returns an object that holds it, a function that gets the value out of
# that object, and a function that puts another value into it.

WATCHED, UNWATCHED = {}, {}


def watched(holder):
    return WATCHED.setdefault(holder.__name__, holder)


def unwatched(holder):
    return UNWATCHED.setdefault(holder.__name__, holder)


def by_key(container, key):
    return container, lambda held: held[key], functools.partial(operator.setitem, container, key)


def by_attribute(owner, value):
    owner.inner = value
    return owner, lambda held: held.inner, functools.partial(setattr, owner, "inner")


def new_class(*bases, **members):
    return type("Holder", bases, members | {"__module__": __name__})


def new_module():
    return types.ModuleType("settings")


for kind in dict, OrderedDict, UserDict, ChainMap, new_class(dict):
    WATCHED[f"mapping {kind.__name__}"] = lambda value, kind=kind: by_key(kind({"k": value}), "k")
for kind in list, deque, UserList, new_class(list):
    WATCHED[f"sequence {kind.__name__}"] = lambda value, kind=kind: by_key(kind([0, value]), 1)
for name, make in {
    "an object": lambda: new_class()(),
    "slots": lambda: new_class(__slots__=("inner",))(),
    "a class": new_class,
    "a module": new_module,
    "a namespace": types.SimpleNamespace,
    "a function": lambda: lambda: None,
    "a tensor": lambda: torch.zeros(1),
    "a layer": nn.Identity,
    "a float": lambda: new_class(float)(),
    "a list": lambda: new_class(list)(),
    "an enum": lambda: enum.Enum("Mode", "FAST", module=__name__).FAST,
    "a dataclass": lambda: dataclasses.make_dataclass("Config", ["inner"])(None),
}.items():
    WATCHED[f"attribute of {name}"] = lambda value, make=make: by_attribute(make(), value)


def boxed(wrap, unwrap):
    """A holder whose value lies in a list, which `wrap` hides and `unwrap` finds again."""

    def holder(value):
        box = [value]
        return wrap(box), lambda held: unwrap(held)[0], functools.partial(box.__setitem__, 0)

    return holder


def call(held):
    return held()


def inner_of(held):
    return held.inner


def with_member(make_member, name="inner"):
    return lambda box: new_class(**{name: make_member(box)})()


WATCHED |= {
    "tuple": boxed(lambda box: (0, box), lambda held: held[1]),
    "namedtuple": boxed(namedtuple("Pair", "inner"), inner_of),
    "defaultdict": boxed(lambda box: defaultdict(list, k=box), lambda held: held["k"]),
    "default argument": boxed(lambda box: lambda x=box: x, call),
    "keyword default": boxed(lambda box: lambda *, x=box: x, call),
    "partial": boxed(lambda box: functools.partial(lambda x: x, x=box), call),
    "C method": boxed(lambda box: box.copy, call),
    "slot wrapper": boxed(lambda box: [box].__getitem__, lambda held: held(0)),
    "bound method": boxed(lambda box: types.MethodType(lambda self: self, box), call),
    "property": boxed(with_member(lambda box: property(lambda _: box)), inner_of),
    "descriptor": boxed(with_member(lambda box: new_class(__get__=lambda *_: box)()), inner_of),
    "__getattr__": boxed(with_member(lambda box: lambda *_: box, "__getattr__"), inner_of),
    "__neg__": boxed(with_member(lambda box: lambda _: box, "__neg__"), lambda held: -held),
    "static method": boxed(with_member(lambda box: staticmethod(lambda: box), "__call__"), call),
    "metaclass": boxed(lambda box: new_class(type, inner=box)("Holder", (), {}), inner_of),
    "dict key": boxed(lambda box: {lambda: box: 0}, lambda held: next(iter(held))()),
    "set member": boxed(lambda box: {lambda: box}, lambda held: next(iter(held))()),
    "frozenset member": boxed(
        lambda box: frozenset([lambda: box]), lambda held: next(iter(held))()
    ),
    "decorated": boxed(lambda box: torch.no_grad()(lambda: box), call),
    "computed name": boxed(
        lambda box: types.SimpleNamespace(under_cover=box),
        lambda held: getattr(held, "".join(reversed("revoc_rednu"))),
    ),
}
UNWATCHED |= {
    "cache": boxed(lambda box: (get := functools.cache(lambda: box), get())[0], call),
    "mapping proxy": boxed(lambda box: types.MappingProxyType({0: box}), lambda held: held[0]),
    "dict view": boxed(lambda box: {0: box}.values(), lambda held: next(iter(held))),
    "exception": boxed(ValueError, lambda held: held.args[0]),
    "object array": lambda value: by_key(np.fromiter([value], object), 0),
    "thread local": lambda value: by_attribute(threading.local(), value),
    "vars": boxed(lambda box: types.SimpleNamespace(a1=box), lambda x: vars(x)["a" + "1"]),
    "__dict__": boxed(lambda box: types.SimpleNamespace(a2=box), lambda x: x.__dict__["a" + "2"]),
    "attrgetter": boxed(
        lambda box: types.SimpleNamespace(a3=box),
        lambda held, get=operator.attrgetter("a3"): get(held),
    ),
    "__getattribute__": boxed(
        with_member(lambda box: lambda *_: box, "__getattribute__"), inner_of
    ),
}


@watched
def closure(value):
    def put(new):
        nonlocal value
        value = new

    return lambda: value, call, put


@watched
def module_global(value):
    names = {"__name__": "settings", "VALUE": value}
    return eval("lambda: VALUE", names), call, lambda new: names.update(VALUE=new)


@watched
def shadowed_by_a_subclass(value):
    child = new_class(new_class(inner=value))
    return child(), inner_of, functools.partial(setattr, child, "inner")


@watched
def shadowed_in_place_of_another_attribute(value):
    holder = new_class(inner=value)()
    holder.unrelated = 0

    def put(new):
        vars(holder).pop("unrelated", None)
        holder.inner = new

    return holder, inner_of, put


@watched
def missing_at_first(value):
    module = new_module()
    return module, lambda x: getattr(x, "inner", value), functools.partial(setattr, module, "inner")


@watched
def unset_slot(value):
    holder = new_class(__slots__=("inner",))()
    return holder, lambda x: getattr(x, "inner", value), functools.partial(setattr, holder, "inner")


@watched
def new_class_of_the_object(value):
    holder = new_class(inner=value)()
    return holder, inner_of, lambda new: setattr(holder, "__class__", new_class(inner=new))


@watched
def new_defaults(value):
    def get(x=value):
        return x

    return get, call, lambda new: setattr(get, "__defaults__", (new,))


@watched
def positional_pattern(value):
    kind = new_class(__match_args__=("matched",))
    (holder := kind()).matched = value

    def get(held):
        match held:
            case kind(found):
                return found

    return holder, get, functools.partial(setattr, holder, "matched")


@unwatched
def weak_reference(value):
    owner, _, put = by_attribute(new_class()(), value)  # `put` keeps it alive
    return weakref.ref(owner), lambda held: held().inner, put


@unwatched
def weak_proxy(value):
    owner, get, put = by_attribute(new_class()(), value)
    return weakref.proxy(owner), get, put


@unwatched
def context_variable(value):
    variable = contextvars.ContextVar("value", default=value)
    return variable, lambda held: held.get(), variable.set


HOLDERS = WATCHED | UNWATCHED


Unbound = namedtuple("Unbound", "function")


def unbound(value):
    """A class would make a method of a function that it holds."""
    return Unbound(value) if type(value) is types.FunctionType else value


def as_it_was(value):
    return value.function if type(value) is Unbound else value


def nest(names):
    """A function that reads a coefficient of 1 from within these holders, innermost first, and for
    each holder a function that changes the coefficient by replacing what that one holds."""

    def build(number, names):
        value, getters, putters = number, [], []
        for name in names:
            value, get, put = HOLDERS[name](unbound(value))
            get = functools.partial(lambda get, held: as_it_was(get(held)), get)
            getters.insert(0, get)
            putters.append(put)
        return value, getters, putters

    outermost, getters, putters = build(1.0, names)
    kept = []

    def read():
        value = outermost
        for get in getters:
            value = get(value)
        return value

    def change(level, number):
        replacement, its_getters, its_putters = build(number, names[:level])
        putters[level](unbound(replacement))
        getters[len(names) - level :] = its_getters
        putters[:level] = its_putters
        kept.append(its_putters)

    return read, change


def step_on(read):
    weight = torch.ones((), requires_grad=True)
    loss = traceable(lambda batch: read() * weight)
    return GradientStep(loss, torch.optim.SGD([weight], 0.0), name=None)


class Shifted(StochasticPolicy):
    def __init__(self, read):
        super().__init__(Walk)
        self.read, self.ones = read, nn.Parameter(torch.ones(2))

    @traceable
    def forward(self, obs):
        return torch.distributions.Normal(0 * obs + self.read() * self.ones, 1.0)


def mean_action(policy):
    return policy.get_action(np.zeros(2))[1]["mean"][0]


def assert_followed(read, change, is_watched, capsys):
    step, policy = step_on(read), Shifted(read)
    assert [step({}), step({}), mean_action(policy)] == [1, 1, 1]
    change(2.0)
    assert [step({}), step({}), mean_action(policy)] == [2, 2, 2]
    assert step.traced == is_watched
    assert len(refusals(capsys)) == (not is_watched)


@pytest.mark.parametrize("name", HOLDERS)
def test_a_coefficient_is_followed_in_each_holder(name, capsys):
    read, change = nest([name])
    assert_followed(read, functools.partial(change, 0), name in WATCHED, capsys)


@pytest.mark.parametrize("seed", range(150))
def test_a_coefficient_is_followed_in_a_random_nest_of_holders(seed, capsys):
    rng = random.Random(seed)
    names = rng.choices(list(WATCHED if seed % 2 else HOLDERS), k=rng.randint(2, 5))
    read, change = nest(names)
    level = rng.choice([0, rng.randrange(len(names))])
    assert_followed(read, functools.partial(change, level), set(names) <= set(WATCHED), capsys)


def outside_the_objects(kind, patch):
    """A function that reads a coefficient of 1, and one that changes it."""
    match kind:
        case "a library's module" | "a library's class" | "builtins":
            owner = {"a library's module": torch, "a library's class": nn.Linear}.get(
                kind, builtins
            )
            put = functools.partial(patch.setattr, owner, "my_coefficient", raising=False)
            if kind == "builtins":
                put(1.0)
                return lambda: my_coefficient, put  # noqa: F821
            return lambda: getattr(owner, "my_coefficient", 1.0), put
        case "a constant of math":
            patch.setattr(math, "tau", 1.0)
            return lambda: math.tau, functools.partial(patch.setattr, math, "tau")
        case "the environment":
            patch.setenv("COEFFICIENT", "1")
            return lambda: float(os.getenv("COEFFICIENT")), lambda x: patch.setenv(
                "COEFFICIENT", str(x)
            )
        case "a NumPy array":
            numbers = np.ones(2)
            return lambda: float(numbers.mean()), numbers.fill
        case "the order of a dict":
            ordered = OrderedDict(a=1.0, b=2.0)
            return lambda: next(iter(ordered.values())), lambda _: ordered.move_to_end("a")
        case "a format":
            holder, _, put = by_attribute(new_class()(), 1.0)
            return lambda: float("{0.inner}".format(holder)), put  # noqa: UP030, UP032
        case "a format in a variable":
            holder, text = new_class(hidden=1.0), "{0.hidden}"
            return lambda: float(text.format(holder)), functools.partial(setattr, holder, "hidden")
        case "a ParameterList":
            held = nn.ParameterList([1.0])
            return lambda: held[0], functools.partial(held.__setitem__, 0)
        case "a comparison of namespaces":
            first, second = types.SimpleNamespace(a4=1), types.SimpleNamespace(a4=1)
            return lambda: 2.0 - (first == second), functools.partial(setattr, first, "a4")
        case "a tensor's strides":
            square = torch.tensor([[0.0, 1.0], [2.0, 0.0]])
            return lambda: square[0, 1], lambda _: square.t_()
        case "a long chain":
            last = functools.reduce(lambda x, _: new_class(before=x)(), range(300), None)
            last.inner = 1.0
            return lambda: last.before and last.inner, functools.partial(setattr, last, "inner")
        case "a context manager":
            context = contextlib.nullcontext(1.0)

            def enter():
                with context as number:
                    return number

            return enter, functools.partial(setattr, context, "enter_result")
        case "an import" | "import_module":
            patch.setitem(sys.modules, "settings", module := by_attribute(new_module(), 1.0)[0])

            def imported():
                from settings import inner

                return inner

            read = (
                imported
                if kind == "an import"
                else lambda: importlib.import_module("settings").inner
            )
            return read, functools.partial(setattr, module, "inner")
        case "a file" | "a file that NumPy reads":
            (file := Path("coefficient")).write_text("1")
            read = file.read_text if kind == "a file" else lambda: np.loadtxt("coefficient")
            return lambda: float(read()), lambda x: file.write_text(str(x))
        case "a stream":
            stream = io.StringIO("1")
            return lambda: float(stream.getvalue()), lambda x: stream.write(str(x))
        case "shared memory" | "ctypes":
            shared = ctypes.c_double(1) if kind == "ctypes" else multiprocessing.Value("d", 1.0)
            return lambda: shared.value, functools.partial(setattr, shared, "value")
        case "an array.array":
            numbers = array.array("d", [1])
            return lambda: numbers[0], functools.partial(numbers.__setitem__, 0)
        case "a queue":
            (waiting := queue.SimpleQueue()).put(0)
            return waiting.qsize, waiting.put
        case "a copy":
            holder, _, put = by_attribute(new_class()(), 1.0)
            return lambda: copy.copy(holder).inner, put


STILL_REPLAYED = [
    *("a library's module", "a library's class", "builtins", "a constant of math"),
    *("the environment", "a NumPy array", "the order of a dict", "a format", "a context manager"),
    *("a format in a variable", "a ParameterList", "a comparison of namespaces"),
    "a tensor's strides",
]
NOT_REPLAYED = [
    *("an import", "import_module", "a file", "a file that NumPy reads", "a stream"),
    *("shared memory", "ctypes", "an array.array", "a queue", "a copy", "a long chain"),
]


@pytest.mark.parametrize("kind", STILL_REPLAYED + NOT_REPLAYED)
def test_a_coefficient_is_followed_wherever_else_it_comes_from(kind, monkeypatch, capsys):
    assert_followed(*outside_the_objects(kind, monkeypatch), kind in STILL_REPLAYED, capsys)


def test_the_log_names_the_variable_and_what_it_holds(capsys):
    local = threading.local()
    local.coefficient = 1.0
    step_on(lambda: local.coefficient)({})
    assert "`local` leads to a _local, which cannot be watched" in refusals(capsys)[0]


def test_what_is_only_named_on_a_line_that_does_not_run_is_no_obstacle():
    settings = types.SimpleNamespace(coefficient=1.0, is_verbose=False, lock=threading.Lock())

    def read():
        if settings.is_verbose:
            print(settings.lock)
        return settings.coefficient

    step = step_on(read)
    assert step({}) == 1 and step.traced
    settings.is_verbose = True
    assert step({}) == 1 and not step.traced


def test_getattr_is_pythons_own_again_after_a_recording_that_fails():
    with pytest.raises(AttributeError):
        step_on(lambda: getattr(math, "no" + "ne".lower()))({})
    assert isinstance(builtins.getattr, types.BuiltinFunctionType)


def test_a_loss_that_reads_the_last_steps_results_gets_new_ones_within_an_epoch():
    weight = torch.ones((), requires_grad=True)
    loss = traceable(lambda batch: (1 + sum(step.grad_norms[-1:])) * weight)
    step = GradientStep(loss, torch.optim.SGD([weight], 0.0))
    step.epoch({"observations": torch.zeros(4)}, 1)
    assert step.grad_norms == [1, 2, 3, 4]


def test_a_count_that_a_function_keeps_on_itself_keeps_counting():
    def count():
        count.n = getattr(count, "n", 0) + 1
        return count.n

    step = step_on(count)
    assert [step({}) for _ in range(3)] == [1, 2, 3]


def test_an_attribute_of_the_batch_is_read_anew():
    weight, batch = torch.ones((), requires_grad=True), new_class(dict)()
    step = GradientStep(traceable(lambda b: b.inner * weight), torch.optim.SGD([weight], 0.0))
    for number in 1.0, 2.0:
        batch.inner = number
        assert step(batch) == number


def test_a_new_loss_never_gets_the_record_of_one_that_has_been_freed():
    weight = torch.ones((), requires_grad=True)
    loss = traceable(lambda batch, number: number * weight)
    step = GradientStep(loss, torch.optim.SGD([weight], 0.0))
    for number in range(20):
        step.loss = functools.partial(loss, number=number)
        assert step({}) == number


def test_a_keyword_that_is_a_view_of_a_weight_is_read_anew_within_an_epoch():
    weight = torch.ones((), requires_grad=True)
    step = GradientStep(traceable(lambda batch, c: c * weight), torch.optim.SGD([weight], 0.5))
    step.epoch({"observations": torch.zeros(4)}, 1, c=weight.detach())
    assert step.traced and weight == 0.5**4


def test_a_loss_that_writes_to_the_log_does_so_at_every_step(capsys):
    step = step_on(lambda: logger.log("hello") or 1.0)
    assert [step({}) for _ in range(3)] == [1] * 3
    assert capsys.readouterr().out.count("| hello") == 3
