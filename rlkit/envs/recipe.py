"""Recipes from which any process can build copies of an env."""

import importlib.util
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, partial
from itertools import repeat
from typing import Any, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec as _Registration
from gymnasium.wrappers import FrameStackObservation

from rlkit.checks import InputError, check_choice, import_extra
from rlkit.envs.adapters.simulator import is_simulator, simulator_in
from rlkit.envs.adapters.team import ParallelId, is_multi_agent, team_of
from rlkit.envs.adapters.turns import Turns, team_for
from rlkit.envs.batch import EnvBatch
from rlkit.envs.config import EnvConfig
from rlkit.envs.copies.spares import borrowed, build_env, keep_spare_for, probe
from rlkit.envs.description import describe_env
from rlkit.envs.layers import UserEnv, env_method, layers, spec_of
from rlkit.envs.mjlab import MjlabTask, is_mjlab_id
from rlkit.envs.observation_layout import ReadAs
from rlkit.envs.registry import EnvSource
from rlkit.envs.sources import BuildsEnvs, is_instance, not_an_env, registration_of
from rlkit.envs.spaces import FlatSpace, Space
from rlkit.envs.spec import EnvSpec, StateFinder, padded_spec, with_layout_of_run, with_read_as
from rlkit.envs.states import States, states_of
from rlkit.envs.tasks.multitask import TaskSet, common_spec
from rlkit.envs.tasks.rl2 import RL2Env
from rlkit.envs.values import Agent
from rlkit.envs.vector import is_vector, starts_with_tensors, vector_spec
from rlkit.envs.wrappers.action_scaling import NormalizedActions, with_unit_actions
from rlkit.envs.wrappers.atari import is_atari_id
from rlkit.envs.wrappers.learned import Learned, Learners, normalizers_of
from rlkit.envs.wrappers.masks import mask_method, with_mask_entry
from rlkit.envs.wrappers.reward_reduction import RewardMetric, check_metric
from rlkit.run.stored_pickles import dump_stored
from rlkit.types import PlainData, Summarized, Unchanging

_WRAPPING = frozenset({"normalized", "masked", "reward_metric", "read_as"})
_OF_SOME_TEAMS = ("takes_turns", "own_specs")


@dataclass(frozen=True)
class Inspection(Unchanging):
    """What a copy of the env showed besides its spaces. The defaults stand for "not known"."""

    has_mask_method: bool = False
    may_stack_frames: bool = True
    normalizer_names: tuple[str, ...] = ()
    returns_tensors: bool | None = None
    simulators_device: str | None = None  # None for any other env
    description: dict[str, Any] | None = None  # from `describe_env`


@dataclass(eq=False, repr=False)
class EnvRecipe(Unchanging, Summarized, PlainData, BuildsEnvs):
    """What `make_env` returns. `spec` describes the env, and `build()` makes a copy of it.

    For a multi-agent env, `agents` names them, `agent_specs` has each one's spec, and `takes_turns`
    says whether they act one at a time. `spec` describes any one of them; or if their spaces
    differ, the padded vectors that paths hold.

    For a recipe from `make_vec_env`, `spec` describes one row, and `build()` makes a vector env of
    one.

    `origin` holds the env's source, its arguments and its wrappers. `inner_id` is the id that the
    env is registered under, if any, even when a function makes it.
    """

    spec: EnvSpec
    origin: EnvConfig
    agents: tuple[Agent, ...] = ()
    inner_id: str | None = None
    is_inspected: bool = True  # if not, `make_env` looks at a copy of the env to complete `spec`
    inspection: Inspection = Inspection()
    takes_turns: bool = False
    own_specs: tuple[EnvSpec, ...] = ()  # one for each agent, if they cannot share a policy
    learned_by_wrappers = Learned()  # in the latest training on this recipe

    def __post_init__(self) -> None:
        # The spec must not refer to the recipe, so that a spare is closed as soon as both are gone.
        seen, n_agents = self.spec.observation_space, len(self.agents)
        self._find_states = find = cache(partial(_states_of_copy, self.origin, seen, n_agents))
        finder = StateFinder(lambda: find().space)
        self.spec = replace(self.spec, state_space=None, state_finder=finder)
        keep_spare_for(self.origin)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("_storable", "_find_states")}
        return state | {"inspection": replace(self.inspection, description=None)}

    def build(self) -> UserEnv:
        """Build a new copy of the env. Its wrappers have what they have learned in training."""
        if self.tasks:
            raise InputError("a copy has one task; choose it with make_env(env, task=NAME)")
        env = self.build_untrained()
        if learned := self.learned_by_wrappers:
            Learners(env).take(learned, is_frozen=True)
        return env

    def build_untrained(self) -> UserEnv:
        """Build a new copy of the env, whose wrappers have learned nothing."""
        return build_env(self.origin)

    @property
    def tasks(self) -> dict[str, "EnvRecipe"]:
        """The tasks that were given to `make_multitask_env`, by name. Any other env has none."""
        source, is_chosen = self.origin.source, "task" in self.origin.kwargs
        return source.recipes if isinstance(source, TaskSet) and not is_chosen else {}

    @property
    def task_columns(self) -> slice | None:
        """Where flat observations hold the one-hot task, if there are several tasks."""
        stop = self.observation_space.flat_dim - self.origin.masked * self.action_space.flat_dim
        return slice(stop - len(self.tasks), stop) if self.tasks else None

    def of_copy(self, index: int) -> Self:
        """The recipe of a sampler's env with this index. Several tasks take the envs in turn."""
        if not (names := list(self.tasks)):
            return self
        kwargs = self.origin.kwargs | {"task": names[index % len(names)]}
        recipe = replace(self, origin=replace(self.origin, kwargs=kwargs))
        recipe.learned_by_wrappers = self.learned_by_wrappers
        return recipe

    def find_states(self) -> States:
        """Find the space of the env's states. The first call resets a copy."""
        return self._find_states()

    @cached_property
    def returns_tensors(self) -> bool:
        """Whether the observations of a vector env are tensors. To see that, a copy is reset."""
        if self.is_simulator:
            return True
        if self.origin.n_shards and self.inspection.returns_tensors is None:
            with probe(self.origin, only_to_look=False) as env:
                return starts_with_tensors(env)
        return bool(self.origin.n_shards and self.inspection.returns_tensors)

    @property
    def is_simulator(self) -> bool:
        return self.inspection.simulators_device is not None or is_mjlab_id(self.origin.name)

    @property
    def normalizer_names(self) -> tuple[str, ...]:
        """The names of gymnasium's normalisers among the env's wrappers, such as "obs_rms 1"."""
        return self.inspection.normalizer_names

    @property
    def agent_specs(self) -> dict[Agent, EnvSpec]:
        """The spec that each agent's policy is built for."""
        return dict(zip(self.agents, self.own_specs or repeat(self.spec), strict=False))

    @property
    def policy_specs(self) -> tuple[EnvSpec, ...]:
        """The one spec of all policies, or else each agent's."""
        return self.own_specs or (self.spec,)

    @property
    def observation_space(self) -> Space:
        return self.spec.observation_space

    @property
    def action_space(self) -> Space:
        return self.spec.action_space

    def __repr__(self) -> str:
        arguments = "".join(f", {key}={value!r}" for key, value in self.origin.kwargs.items())
        kind = "atari" if self.origin.atari else "vec_env" if self.origin.n_shards else "env"
        arguments = f", n_shards={self.origin.n_shards}" * (self.origin.n_shards > 1) + arguments
        arguments += f", read_as={self.origin.read_as!r}" * bool(self.origin.read_as)
        made = f"make_{kind}({self.origin.name!r}{arguments})"
        if isinstance(source := self.origin.source, TaskSet):
            made = f"make_multitask_env({source.recipes})"
            made = f"make_env({made}{arguments})" if arguments else made
        for wrapper in self.origin.wrappers:
            made = f"{wrapper.partition('=')[0]}({made})"
        if self.origin.episodes_per_trial:
            made = f"RL2Env({made}, {self.origin.episodes_per_trial})"
        made = f"with_action_mask({made})" if self.origin.masked else made
        return f"normalize({made})" if self.origin.normalized else made

    def summarize_settings(self) -> dict[str, Any]:
        names = ("n_shards", "masked", "read_as", "episodes_per_trial", "wrappers")
        options = {name: getattr(self.origin, name) for name in names}
        if isinstance(source := self.origin.source, TaskSet):
            options |= {"tasks": source.recipes, "task_order": list(source.recipes)}
            options |= {"scale_rewards": source.scale_rewards}
        return {
            "name": self.origin.name,
            "kwargs": self.origin.kwargs,
            "normalized": self.origin.normalized,
            "atari": self.origin.atari or None,
            "reward_metric": self.origin.reward_metric,
        } | {name: value for name, value in options.items() if value}

    @cached_property
    def _storable(self) -> bool:
        if is_simulator(self.origin.source):
            return False
        try:
            dump_stored((self.origin.source, self.origin.kwargs, self.origin.reward_metric))
        except Exception:
            return False  # it can still train in one process, and snapshots then omit the env
        return True

    def to_plain_data(self) -> dict[str, Any]:
        source = self.origin.source if self._storable else None
        kwargs = self.origin.kwargs if self._storable else {}
        env_id = source.id if isinstance(source, _Registration | ParallelId | MjlabTask) else None
        return vars(self.origin) | {
            "source": source,
            "kwargs": kwargs,
            "reward_metric": self.origin.reward_metric if self._storable else None,
            "id": env_id,
            "spec": self.spec,
            "agents": self.agents,
            "inner_id": self.inner_id,
            "is_inspected": self.is_inspected,
            "learned": self.learned_by_wrappers or None,
            **{name: vars(self)[name] for name in _OF_SOME_TEAMS if getattr(self, name)},
        }

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        # An id that this process knows needs no stored code, and so no trust.
        env_id, agents = plain["id"], plain["agents"]
        is_ale = plain["atari"] or is_atari_id(str(env_id))
        if env_id and is_ale and importlib.util.find_spec("ale_py"):
            import_extra("ale_py")
        source = gymnasium.registry.get(env_id, plain["source"])
        if env_id and agents and ":" not in env_id:  # a module's name would be code to import
            source = ParallelId(env_id)
        if env_id and is_mjlab_id(env_id):
            source = MjlabTask(str(env_id))
        origin = replace(
            EnvConfig(*(plain[field.name] for field in fields(EnvConfig))), source=source
        )
        own = {name: plain[name] for name in _OF_SOME_TEAMS if name in plain}
        recipe = cls(plain["spec"], origin, agents, plain["inner_id"], plain["is_inspected"], **own)
        if learned := plain["learned"]:
            recipe.learned_by_wrappers = learned
            recipe.inspection = Inspection(normalizer_names=tuple(learned.statistics))
        return recipe


def _states_of_copy(origin: EnvConfig, observation_space: FlatSpace, n_agents: int) -> States:
    with probe(origin, only_to_look=False) as env:
        return states_of(env, origin.name, observation_space, n_agents)


def config_of(env: EnvSource) -> EnvConfig:
    """What any source of an env says about how to build it. No copy is built."""
    if isinstance(env, EnvRecipe | EnvConfig):
        return env.origin if isinstance(env, EnvRecipe) else env
    if isinstance(env, str | _Registration):
        env = registration_of(env) if isinstance(env, str) else env
        name = env.id
    elif is_instance(env):
        name = type(getattr(env, "unwrapped", env)).__name__
    elif hasattr(env, "get_actions"):
        raise InputError(f"got a {type(env).__name__} for the env: are env and policy swapped?")
    elif callable(env):
        name = getattr(env, "__name__", type(env).__name__)
    else:
        raise InputError(not_an_env(env))
    return EnvConfig(name, env, n_shards=int(is_vector(env) or isinstance(env, MjlabTask)))


def recipe_of(env: EnvSource, **changes: Any) -> EnvRecipe:
    """A recipe for the env, with `changes` to its origin. No copy is looked at for a change that
    only adds a wrapper of rlkit's, whose effect on the spec is known."""
    before = config_of(env)
    origin = replace(before, **changes)
    changed = {name for name, value in changes.items() if value is not getattr(before, name)}
    if isinstance(env, EnvRecipe) and env.is_inspected and changed <= _WRAPPING:
        recipe = env
    else:
        recipe = _inspect(replace(origin, normalized=False, masked=False))
        origin = replace(origin, read_as=origin.read_as or recipe.spec.read_as)  # an EnvBatch's own
    read_as = None if origin.episodes_per_trial else origin.read_as  # `RL2Env` has applied it

    def wrapped(spec: EnvSpec) -> EnvSpec:
        spec = with_read_as(spec, None)
        spec = with_mask_entry(spec) if origin.masked > recipe.origin.masked else spec
        spec = with_unit_actions(spec) if origin.normalized > recipe.origin.normalized else spec
        return with_read_as(spec, read_as)

    own = tuple(map(wrapped, recipe.own_specs))
    spec = padded_spec(own) if own else wrapped(recipe.spec)
    recipe = replace(recipe, spec=spec, origin=origin, own_specs=own)
    if isinstance(env, EnvRecipe):
        recipe.learned_by_wrappers = env.learned_by_wrappers
    return recipe


def _inspect(origin: EnvConfig) -> EnvRecipe:
    """Look at a copy of the env, and make a recipe of what it shows."""
    if origin.kwargs and is_instance(origin.source):
        names = ", ".join(origin.kwargs)
        raise InputError(f"{names} cannot be passed to an env that is already made")
    if isinstance(origin.source, TaskSet):
        return _inspect_tasks(origin, origin.source)
    with borrowed(origin) as env:
        team, found = team_of(env), layers(env)
        spec = vector_spec(env) if origin.n_shards else team.agent_spec if team else spec_of(env)
        if isinstance(acting := env.env if isinstance(env, RL2Env) else env, NormalizedActions):
            spec = replace(spec, raw_action_space=acting.env.action_space)
        registration = getattr(found[-1], "spec", None)
        inner_id = registration.id if isinstance(registration, _Registration) else None
        may_reset = origin.n_shards and not origin.is_vector_instance  # it is never a spare
        inspection = Inspection(
            has_mask_method=not isinstance(env, EnvBatch) and mask_method(env) is not None,
            may_stack_frames=FrameStackObservation in map(type, found),
            normalizer_names=tuple(name for name, *_ in normalizers_of(env)),
            description=describe_env(env),
            returns_tensors=starts_with_tensors(env) if may_reset else None,
            simulators_device=str(env_method(env, "device")) if simulator_in(env) else None,
        )
        agents, own = (team.agents, team.own_specs) if team else ((), ())
        takes_turns = isinstance(team, Turns)
        return EnvRecipe(spec, origin, agents, inner_id, True, inspection, takes_turns, own)


def _inspect_tasks(origin: EnvConfig, source: TaskSet) -> EnvRecipe:
    """Make a multitask recipe of what the tasks' own recipes show."""
    kwargs = dict(origin.kwargs)
    chosen = check_choice("task", kwargs.pop("task"), source.recipes) if "task" in kwargs else None
    tasks = {name: make_env(recipe, **kwargs) for name, recipe in source.recipes.items()}
    for name, task in tasks.items():
        if task.origin.n_shards or task.agents or task.tasks:
            raise InputError(f"a task is a single env with one agent, but {name!r} is {task!r}")
    spec = common_spec({name: task.spec for name, task in tasks.items()})
    if chosen:
        spec = replace(spec, raw_action_space=tasks[chosen].spec.raw_action_space)
    first = next(iter(tasks.values())).inspection
    inspection = replace(first, may_stack_frames=False, description={"id": None})
    return EnvRecipe(spec, origin, inspection=inspection)


def make_env(
    env: EnvSource, *, reward_metric: RewardMetric = None, read_as: ReadAs = None, **kwargs: Any
) -> EnvRecipe:
    """A recipe from an id, a function that returns an env, an instance, or a recipe.

    The env is gymnasium's kind, or either of PettingZoo's. `kwargs` go to the registry's `make`
    or to the function. An instance is never stepped: its copies are, and they have all that is set
    on it. `reward_metric` makes one number of the agents' returns, or of a vector reward: it is
    "mean" (the default for agents), "sum", "min", "max", or a function of the vector.

    `read_as` overrules how networks read the observation: "vector", "image", "channels_first" or
    "channels_last" for every Box with 2 to 4 axes, or a dict of those and "mask" by entry.
    """
    is_complete = isinstance(env, EnvRecipe) and env.is_inspected
    if is_complete and not kwargs and reward_metric is None and read_as is None:
        return env
    origin = config_of(env)
    metric = origin.reward_metric if reward_metric is None else check_metric(reward_metric)
    kwargs = origin.kwargs | kwargs if kwargs else origin.kwargs
    return recipe_of(env, kwargs=kwargs, reward_metric=metric, read_as=read_as or origin.read_as)


def as_spec(env: EnvSource | EnvSpec) -> EnvSpec:
    """The spec of what a network is built for. An instance is read without a copy."""
    if isinstance(env, EnvSpec):
        spec = env
    elif is_instance(env) and not is_vector(env):
        spec = team_for(env).agent_spec if is_multi_agent(env) else spec_of(env)
        spec = replace(spec, state_finder=StateFinder(lambda: make_env(env).find_states().space))
    else:
        spec = make_env(env).spec
    return with_layout_of_run(spec)
