"""Recipes from which any process can build copies of an env."""

import importlib.util
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec as _Registration
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import FrameStackObservation

from rlkit.checks import InputError, check_int, check_limit, import_extra
from rlkit.envs.adapters.team import ParallelId, Team, is_multi_agent, team_of
from rlkit.envs.atari import FRAMES_SHAPE, is_atari, is_atari_id
from rlkit.envs.batch import EnvBatch
from rlkit.envs.description import describe_env
from rlkit.envs.learned import Learned, Learners, normalizers_of
from rlkit.envs.masked import (
    mask_in,
    mask_method,
    masked_space,
)
from rlkit.envs.normalized import NormalizedActions, unit_space
from rlkit.envs.origin import Origin, build_env, probe
from rlkit.envs.reading import ReadAs
from rlkit.envs.rewards import check_metric
from rlkit.envs.sources import is_instance, not_an_env, registration_of
from rlkit.envs.spec import (
    EnvSpec,
    layers,
    spec_of,
    with_layout_of_run,
    with_read_as,
    with_spaces,
    with_state_finder,
)
from rlkit.envs.states import States, states_of
from rlkit.envs.tasks.rl2 import RL2Env
from rlkit.envs.values import BadValue, check_step, read_reset
from rlkit.envs.vector import starts_with_tensors, vector_layers, vector_spec
from rlkit.envs.wrappers import check_wrappers
from rlkit.run.stored_pickles import dump_stored
from rlkit.types import PlainData, PolicyForEachAgent, Summarized, Unchanging

_WRAPPING = frozenset({"normalized", "masked", "reward_metric", "read_as"})


@dataclass(frozen=True, eq=False, repr=False)
class EnvRecipe(Unchanging, Summarized, PlainData):
    """What `make_env` returns. `spec` describes the env, and `build()` makes a copy of it.

    For a multi-agent env, `agents` names them, and `spec` describes any one of them. For a
    recipe from `make_vec_env`, `spec` describes one row, and `build()` makes a vector env of one.
    `inner_id` is the id that the env is registered under, if any, even when a function makes it.
    """

    spec: EnvSpec
    origin: Origin
    agents: tuple[Any, ...] = ()
    inner_id: str | None = None
    is_inspected: bool = True  # if not, `make_env` looks at a copy of the env to complete `spec`
    _has_mask_method = False
    _may_stack_frames = True
    normalizer_names = tuple[str, ...]()  # their names
    learned_by_wrappers = Learned()  # by its wrappers, in the latest training on it
    _description = None  # of the copy that was built to find the spec

    def __post_init__(self) -> None:
        if isinstance(self.spec, EnvSpec):
            vars(self)["spec"] = with_state_finder(self.spec, lambda: self.find_states().space)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def __getstate__(self) -> dict[str, Any]:
        return {
            k: v for k, v in vars(self).items() if k not in ("_storable", "_states", "_description")
        }

    def build(self) -> Any:
        """A new copy of the env. Its wrappers have what they have learned in training."""
        env = self.build_untrained()
        if learned := self.learned_by_wrappers:
            Learners(env).take(learned, is_frozen=True)
        return env

    def build_untrained(self) -> Any:
        return build_env(self.origin)

    def has_mask_method(self) -> bool:
        return self._has_mask_method

    def may_stack_frames(self) -> bool:
        return self._may_stack_frames

    def description(self) -> dict[str, Any] | None:
        return self._description

    def find_states(self) -> States:
        return self._states

    @cached_property
    def _states(self) -> States:
        with probe(self.origin, only_to_look=False) as env:
            return states_of(env, self.origin.name, self.spec, len(self.agents))

    @cached_property
    def returns_tensors(self) -> bool:
        """Whether the observations of a vector env are tensors. To see that, a copy is reset."""
        if not self.origin.n_shards:
            return False
        with probe(self.origin, only_to_look=False) as env:
            return starts_with_tensors(env)

    @property
    def observation_space(self) -> Any:
        return self.spec.observation_space

    @property
    def action_space(self) -> Any:
        return self.spec.action_space

    def __repr__(self) -> str:
        arguments = "".join(f", {key}={value!r}" for key, value in self.origin.kwargs.items())
        kind = "atari" if self.origin.atari else "vec_env" if self.origin.n_shards else "env"
        arguments = f", n_shards={self.origin.n_shards}" * (self.origin.n_shards > 1) + arguments
        arguments += f", read_as={self.origin.read_as!r}" * bool(self.origin.read_as)
        made = f"make_{kind}({self.origin.name!r}{arguments})"
        for wrapper in self.origin.wrappers:
            made = f"{wrapper.partition('=')[0]}({made})"
        if self.origin.episodes_per_trial:
            made = f"RL2Env({made}, {self.origin.episodes_per_trial})"
        made = f"with_action_mask({made})" if self.origin.masked else made
        return f"normalize({made})" if self.origin.normalized else made

    def summarize_settings(self) -> dict[str, Any]:
        names = ("n_shards", "masked", "read_as", "episodes_per_trial", "wrappers")
        options = {name: getattr(self.origin, name) for name in names}
        return {
            "name": self.origin.name,
            "kwargs": self.origin.kwargs,
            "normalized": self.origin.normalized,
            "atari": self.origin.atari or None,
            "reward_metric": self.origin.reward_metric,
        } | {name: value for name, value in options.items() if value}

    @cached_property
    def _storable(self) -> bool:
        try:
            dump_stored((self.origin.source, self.origin.kwargs, self.origin.reward_metric))
        except Exception:
            return False  # it can still train in one process, and snapshots then omit the env
        return True

    def to_plain_data(self) -> dict[str, Any]:
        source = self.origin.source if self._storable else None
        kwargs = self.origin.kwargs if self._storable else {}
        env_id = source.id if isinstance(source, _Registration | ParallelId) else None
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
        origin = replace(Origin(*(plain[field.name] for field in fields(Origin))), source=source)
        recipe = cls(plain["spec"], origin, agents, plain["inner_id"], plain["is_inspected"])
        if learned := plain["learned"]:
            vars(recipe).update(
                learned_by_wrappers=learned, normalizer_names=(*learned.statistics,)
            )
        return recipe


def _probed(recipe: EnvRecipe, **changes: Any) -> EnvRecipe:
    """Apply `changes` to the origin, and find the spec and the agents. No copy is built for a
    change that only adds a wrapper of ours, whose effect on the spec is known."""
    before, origin, learned = (
        recipe.origin,
        replace(recipe.origin, **changes),
        recipe.learned_by_wrappers,
    )
    changed = {name for name, value in changes.items() if value is not getattr(before, name)}
    if not recipe.is_inspected or changed - _WRAPPING or before.normalized > origin.normalized:
        recipe = _inspected(replace(origin, normalized=False, masked=False))
    spec = with_read_as(recipe.spec, None)
    if origin.masked > recipe.origin.masked:
        seen = masked_space(spec.observation_space, spec.action_space)
        spec = with_spaces(spec, seen, spec.action_space)
    if origin.normalized > recipe.origin.normalized:
        raw = spec.action_space
        spec = with_spaces(spec, spec.observation_space, unit_space(raw))
        spec.set_raw_action_space(raw)
    read_as = None if origin.episodes_per_trial else origin.read_as  # `RL2Env` has applied it
    probed = replace(recipe, spec=with_read_as(spec, read_as), origin=origin)
    for name in ("_has_mask_method", "_may_stack_frames", "_description", "normalizer_names"):
        vars(probed)[name] = getattr(recipe, name)
    if "returns_tensors" in vars(recipe):
        vars(probed)["returns_tensors"] = recipe.returns_tensors
    vars(probed)["learned_by_wrappers"] = learned
    return probed


def _inspected(origin: Origin) -> EnvRecipe:
    if origin.kwargs and is_instance(origin.source):
        names = ", ".join(origin.kwargs)
        raise InputError(f"{names} cannot be passed to an env that is already made")
    with probe(origin) as env:
        found = vector_layers(env) if origin.n_shards else layers(env)
        if origin.n_shards:
            recipe = EnvRecipe(vector_spec(env), origin)
        elif team := team_of(env):
            recipe = EnvRecipe(team.agent_spec, origin, team.agents)
        else:
            recipe = EnvRecipe(spec_of(env), origin)
        if isinstance(registration := getattr(found[-1], "spec", None), _Registration):
            recipe = replace(recipe, inner_id=registration.id)
        acting = env.env if isinstance(env, RL2Env) else env
        if isinstance(acting, NormalizedActions):
            recipe.spec.set_raw_action_space(acting.env.action_space)
        vars(recipe)["_has_mask_method"] = mask_method(env) is not None
        vars(recipe)["_may_stack_frames"] = FrameStackObservation in map(type, found)
        vars(recipe)["normalizer_names"] = tuple(name for name, *_ in normalizers_of(env))
        vars(recipe)["_description"] = describe_env(env)
        if origin.n_shards and not origin.is_vector_instance:
            vars(recipe)["returns_tensors"] = starts_with_tensors(env)
        return recipe


def _unprobed(env: Any) -> EnvRecipe:
    if isinstance(env, EnvRecipe):
        return env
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
    origin = Origin(name, env, n_shards=int(isinstance(env, VectorEnv | EnvBatch)))
    return EnvRecipe(None, origin, is_inspected=False)  # type: ignore[arg-type]


def to_be_wrapped(env: str, wrappers: Any) -> EnvRecipe:
    """What `make_env` or `make_atari` takes in place of an id, to put these wrappers around it.

    The bare env is never inspected, since a wrapper may be what makes its spaces usable.
    """
    recipe = _unprobed(env)
    return replace(recipe, origin=replace(recipe.origin, wrappers=check_wrappers(wrappers)))


def make_env(
    env: Any, *, reward_metric: Any = None, read_as: ReadAs = None, **kwargs: Any
) -> EnvRecipe:
    """A recipe from an id, a function that returns an env, an instance, or a recipe.

    The env is gymnasium's kind, or a PettingZoo parallel env. `kwargs` go to the registry's `make`
    or to the function. An instance is never stepped: its copies are, and they have all that is set
    on it. `reward_metric` makes one number of the agents' returns, or of a vector reward: it is
    "mean" (the default for agents), "sum", "min", "max", or a function of the vector.

    `read_as` overrules how networks read the observation: "vector", "image", "channels_first" or
    "channels_last" for every Box with 2 to 4 axes, or a dict of those and "mask" by entry.
    """
    is_probed = isinstance(env, EnvRecipe) and env.is_inspected
    if is_probed and not kwargs and reward_metric is None and read_as is None:
        return env
    recipe = _unprobed(env)
    metric = recipe.origin.reward_metric if reward_metric is None else check_metric(reward_metric)
    kwargs = recipe.origin.kwargs | kwargs if kwargs else recipe.origin.kwargs
    read_as = read_as or recipe.origin.read_as
    return _probed(recipe, kwargs=kwargs, reward_metric=metric, read_as=read_as)


def make_vec_env(source: Any, n_shards: int = 1, **kwargs: Any) -> EnvRecipe:
    """A recipe for envs that are stepped as one vector env. It is taken wherever an env is.

    `source` is a gymnasium id with a native vector form, or a function of `num_envs` that returns a
    `gymnasium.vector.VectorEnv`. `kwargs` go to it, and so does a `seed` if it has that parameter.
    A sampler splits its `n_envs` into `n_shards` such envs, and a worker holds whole shards.
    """
    check_limit("n_shards", n_shards := check_int("n_shards", n_shards), "n_envs")
    if names := kwargs.keys() & {"num_envs", "seed"}:
        raise InputError(f"the sampler chooses {min(names)}; set its n_envs and seed instead")
    recipe = _unprobed(source)
    if recipe.origin.is_vector_instance and n_shards > 1:
        raise InputError("a vector env that is already made cannot be split into shards")
    is_single = recipe is source or is_instance(source)
    if (is_single and not recipe.origin.n_shards) or isinstance(recipe.origin.source, ParallelId):
        raise InputError(f"{recipe.origin.name} is a single env; pass an id or a function instead")
    metric = kwargs.pop("reward_metric", recipe.origin.reward_metric)
    metric = None if metric is None else check_metric(metric)
    read_as = kwargs.pop("read_as", None) or recipe.origin.read_as
    kwargs = recipe.origin.kwargs | kwargs
    return _probed(recipe, kwargs=kwargs, n_shards=n_shards, reward_metric=metric, read_as=read_as)


def make_atari(env: Any, **kwargs: Any) -> EnvRecipe:
    """A recipe for an Atari id such as "ALE/Pong-v5", with the usual preprocessing.

    A step repeats its action for 4 frames, and an observation is the last 4 steps' pictures in
    grey, (4, 84, 84). An episode begins with up to 30 idle frames, and is one whole game.
    """
    recipe = _unprobed(env)
    if not is_atari(recipe.origin.source):
        raise InputError(f"{recipe.origin.name} is not an Atari id such as ALE/Pong-v5")
    if "frameskip" in kwargs:
        raise InputError("the preprocessing skips frames itself, so it takes no frameskip")
    read_as = kwargs.pop("read_as", None) or recipe.origin.read_as
    return _probed(recipe, kwargs=recipe.origin.kwargs | kwargs, atari=True, read_as=read_as)


def shows_atari_screen(env: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this is an Atari id whose observations are pictures. No copy is built."""
    origin = _unprobed(env).origin
    if not is_atari(origin.source):
        return False
    return (origin.source.kwargs | origin.kwargs | kwargs).get("obs_type") != "ram"


def normalize(env: Any) -> EnvRecipe:
    """A recipe whose actions are mapped from [-1, 1] to the env's bounds, where they are finite.

    An action with a bound that is infinite, or as good as infinite like 1e30, is not scaled.
    Observations are normalised by the policy (`normalize_obs=True`), not here.
    """
    return _probed(_unprobed(env), normalized=True)


def with_action_mask(env: Any) -> EnvRecipe:
    """A recipe whose observations hold the env's action mask, which every policy then heeds.

    The mask is `info["action_mask"]`, or the result of the env's method `action_masks()`. A Dict
    observation gains the entry `action_mask`, and any other becomes a Dict of `observation` and
    `action_mask`. An env whose observations hold a mask already is left as it is.
    """
    recipe = make_env(env)
    if recipe.spec.mask_entry():
        return recipe
    if all(part.kind == "real" for part in recipe.action_space.parts()):
        raise InputError(f"only discrete actions can be masked, not {recipe.action_space}")
    if not offers_mask(recipe, may_step=True):
        raise InputError(
            f"{recipe.origin.name} has no action mask: neither an 'action_mask' in the info of its "
            "reset or its first step, nor a method action_masks()"
        )
    return with_known_mask(recipe)


def with_known_mask(recipe: EnvRecipe) -> EnvRecipe:
    """`with_action_mask` for an env whose mask has been found before, so no copy is reset."""
    return recipe if recipe.spec.mask_entry() else _probed(recipe, masked=True)


def offers_mask(recipe: EnvRecipe, may_step: bool = False) -> bool:
    """Whether there is a mask outside the observations. To see an info, this resets a copy."""
    if recipe.spec.mask_entry() or all(p.kind == "real" for p in recipe.action_space.parts()):
        return False
    if recipe.has_mask_method():
        return True
    with probe(recipe.origin, only_to_look=False) as env:
        try:
            if team := team_of(env):
                return any(mask_in(info) is not None for info in team.first_infos(may_step))
            if mask_in(read_reset(env.reset(seed=0))[1]) is not None:
                return True
            env.action_space.seed(0)
            info = may_step and check_step(env.step(env.action_space.sample()))[4]
        except BadValue as error:
            raise error.located(recipe.origin.name) from None
        return mask_in(info) is not None


def in_trials(recipe: EnvRecipe, episodes_per_trial: int) -> EnvRecipe:
    """The recipe with `RL2Env` around its env. A snapshot stores that as a number, not as code."""
    episodes_per_trial = check_int("episodes_per_trial", episodes_per_trial)
    if recipe.origin.n_shards or recipe.agents:
        kind = "a multi-agent env" if recipe.agents else "vectorized"
        raise InputError(f"trials need single envs with tasks, but {recipe.origin.name} is {kind}")
    return _probed(recipe, episodes_per_trial=episodes_per_trial)


def env_for(policy: Any, env: Any) -> EnvRecipe:
    """The env's recipe, with what the policy was built for: trials, an action mask, or for an id,
    `make_atari`."""
    member = (
        next(iter(policy.by_agent.values())) if isinstance(policy, PolicyForEachAgent) else policy
    )
    spec = getattr(member, "env_spec", None)
    if not isinstance(spec, EnvSpec):
        return make_env(env)
    sees_frames = spec.observation_space.shape == FRAMES_SHAPE
    is_game = sees_frames and isinstance(env, str) and shows_atari_screen(env, {})
    recipe = make_atari(env) if is_game else make_env(env)
    fits = spec.observation_space.flat_dim == recipe.observation_space.flat_dim
    episodes_per_trial = spec.episodes_in_trial()
    if episodes_per_trial and not (fits or recipe.spec.episodes_in_trial()):
        recipe = in_trials(recipe, episodes_per_trial)
    if recipe.origin.masked:
        return recipe
    n_added = spec.observation_space.flat_dim - recipe.observation_space.flat_dim
    is_mask_added = n_added == recipe.action_space.flat_dim and spec.mask_entry()
    return with_action_mask(recipe) if is_mask_added else recipe


def as_spec(env: Any) -> EnvSpec:
    if isinstance(env, EnvSpec):
        spec = env
    elif is_instance(env) and not isinstance(env, VectorEnv | EnvBatch):
        spec = Team(env).agent_spec if is_multi_agent(env) else spec_of(env)
        spec = with_state_finder(spec, lambda: make_env(env).find_states().space)
    else:
        spec = make_env(env).spec
    return with_layout_of_run(spec)
