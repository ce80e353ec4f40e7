"""Recipes beyond `make_env`'s: vector envs, tasks, Atari, unit actions, masks and trials."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rlkit.checks import InputError, check_bool, check_int, check_limit
from rlkit.envs.adapters.team import ParallelId
from rlkit.envs.batch import EnvBatch
from rlkit.envs.config import EnvConfig
from rlkit.envs.copies.spares import probe
from rlkit.envs.recipe import EnvRecipe, config_of, make_env, recipe_of
from rlkit.envs.registry import EnvSource
from rlkit.envs.sources import is_instance
from rlkit.envs.spec import EnvSpec
from rlkit.envs.tasks.multitask import TaskSet
from rlkit.envs.values import BadValue, check_step, read_reset
from rlkit.envs.wrappers.atari import FRAMES_SHAPE, is_atari
from rlkit.envs.wrappers.by_name import check_wrappers
from rlkit.envs.wrappers.masks import mask_in
from rlkit.envs.wrappers.reward_reduction import check_metric
from rlkit.types import PolicyForEachAgent


def make_vec_env(source: EnvSource, n_shards: int = 1, **kwargs: Any) -> EnvRecipe:
    """A recipe for envs that are stepped as one vector env. It is taken wherever an env is.

    `source` is a gymnasium id with a native vector form, "mjlab:TASK", or a class or a function of
    `num_envs` that gives an `EnvBatch`, a `gymnasium.vector.VectorEnv`, or a simulator: one of
    Isaac Lab, mjlab or ManiSkill, or any with rsl_rl's contract. `kwargs` go to it, and so does a
    `seed` if it has that parameter. It may also be such an env itself, which is then the only copy.
    A sampler splits its `n_envs` into `n_shards` such envs, and a worker holds whole shards.
    """
    check_limit("n_shards", n_shards := check_int("n_shards", n_shards), "n_envs")
    if names := kwargs.keys() & {"num_envs", "seed"}:
        raise InputError(f"the sampler chooses {min(names)}; set its n_envs and seed instead")
    origin = config_of(source)
    if origin.is_vector_instance and n_shards > 1:
        raise InputError("a vector env that is already made cannot be split into shards")
    is_single = isinstance(source, EnvRecipe) or is_instance(source)
    if (is_single and not origin.n_shards) or isinstance(origin.source, ParallelId):
        raise InputError(f"{origin.name} is a single env; pass an id or a function instead")
    metric = kwargs.pop("reward_metric", origin.reward_metric)
    metric = None if metric is None else check_metric(metric)
    read_as = kwargs.pop("read_as", None) or origin.read_as
    kwargs = origin.kwargs | kwargs
    return recipe_of(
        source, kwargs=kwargs, n_shards=n_shards, reward_metric=metric, read_as=read_as
    )


def make_multitask_env(tasks: Mapping[str, EnvSource], *, scale_rewards: bool = True) -> EnvRecipe:
    """A recipe for one policy to learn several tasks, which are envs with equal spaces, by name.

    Each task gets an even share of a sampler's envs, and columns such as `NAME/AverageReturn`. A
    one-hot task follows the observation. `make_env(recipe, task=NAME)` gives one task in that form.

    With `scale_rewards`, an algorithm learns from each task's rewards divided by their running root
    mean square, so that the tasks count alike. The logged returns stay the envs' own.
    """
    is_named = isinstance(tasks, Mapping) and all(isinstance(name, str) and name for name in tasks)
    if not (is_named and tasks):
        raise InputError(f"make_multitask_env takes a dict from names to envs, not {tasks!r}")
    recipes = {name: make_env(env) for name, env in tasks.items()}
    source = TaskSet(recipes, check_bool("scale_rewards", scale_rewards))
    return make_env(EnvConfig("the multitask env", source))


def make_atari(env: EnvSource, **kwargs: Any) -> EnvRecipe:
    """A recipe for an Atari id such as "ALE/Pong-v5", with the usual preprocessing.

    A step repeats its action for 4 frames, and an observation is the last 4 steps' pictures in
    grey, (4, 84, 84). An episode begins with up to 30 idle frames, and is one whole game.
    """
    origin = config_of(env)
    if not is_atari(origin.source):
        raise InputError(f"{origin.name} is not an Atari id such as ALE/Pong-v5")
    if "frameskip" in kwargs:
        raise InputError("the preprocessing skips frames itself, so it takes no frameskip")
    read_as = kwargs.pop("read_as", None) or origin.read_as
    return recipe_of(env, kwargs=origin.kwargs | kwargs, atari=True, read_as=read_as)


def shows_atari_screen(env: EnvSource, kwargs: dict[str, Any]) -> bool:
    """Whether this is an Atari id whose observations are pictures. No copy is built."""
    origin = config_of(env)
    if not is_atari(origin.source):
        return False
    return (origin.source.kwargs | origin.kwargs | kwargs).get("obs_type") != "ram"


def normalize(env: EnvSource) -> EnvRecipe:
    """A recipe whose actions are mapped from [-1, 1] to the env's bounds, where they are finite.

    An action with a bound that is infinite, or as good as infinite like 1e30, is not scaled.
    Observations are normalised by the policy (`normalize_obs=True`), not here.
    """
    return recipe_of(env, normalized=True)


def with_action_mask(env: EnvSource) -> EnvRecipe:
    """A recipe whose observations hold the env's action mask, which every policy then heeds.

    The mask is `info["action_mask"]`, or the result of the env's method `action_masks()`. A Dict
    observation gains the entry `action_mask`, and any other becomes a Dict of `observation` and
    `action_mask`. An env whose observations hold a mask already is left as it is.
    """
    recipe = make_env(env)
    if _shows_mask(recipe):
        return recipe
    if not _has_choices(recipe):
        raise InputError(f"only discrete actions can be masked, not {recipe.action_space}")
    if not offers_mask(recipe, may_step=True):
        raise InputError(
            f"{recipe.origin.name} has no action mask: neither an 'action_mask' in the info of its "
            "reset or its first step, nor a method action_masks()"
        )
    return with_known_mask(recipe)


def _shows_mask(recipe: EnvRecipe) -> bool:
    return any(spec.mask_entry() for spec in recipe.policy_specs)


def _has_choices(recipe: EnvRecipe) -> bool:
    """Whether some part of an action is discrete."""
    return any(p.kind != "real" for spec in recipe.policy_specs for p in spec.action_space.parts())


def with_known_mask(recipe: EnvRecipe) -> EnvRecipe:
    """Apply `with_action_mask` to an env whose mask was found before, so no copy is reset."""
    return recipe if _shows_mask(recipe) else recipe_of(recipe, masked=True)


def offers_mask(recipe: EnvRecipe, may_step: bool = False) -> bool:
    """Whether there is a mask outside the observations. To see an info, this resets a copy."""
    if _shows_mask(recipe) or not _has_choices(recipe):
        return False
    if recipe.inspection.has_mask_method:
        return True
    if recipe.is_simulator:  # it is reset only once
        return False
    with probe(recipe.origin, only_to_look=False) as env:
        if isinstance(env, EnvBatch):
            if not may_step:
                return False
            raise InputError(
                f"with_action_mask does not apply to an EnvBatch; make the observation space of "
                f"{type(env).__name__} a Dict with the entry action_mask, which every policy heeds"
            )

        def has_mask(info: Any) -> bool:
            infos = info["agents"].values() if recipe.agents else [info]
            return any(mask_in(each) is not None for each in infos)

        try:
            if has_mask(read_reset(env.reset(seed=0))[1]):
                return True
            env.action_space.seed(0)
            return may_step and has_mask(check_step(env.step(env.action_space.sample()))[4])
        except BadValue as error:
            raise error.located(recipe.origin.name) from None


def in_trials(recipe: EnvRecipe, episodes_per_trial: int) -> EnvRecipe:
    """The recipe with `RL2Env` around its env. A snapshot stores that as a number, not as code."""
    episodes_per_trial = check_int("episodes_per_trial", episodes_per_trial)
    if recipe.origin.n_shards or recipe.agents:
        kind = "a multi-agent env" if recipe.agents else "vectorized"
        raise InputError(f"trials need single envs with tasks, but {recipe.origin.name} is {kind}")
    return recipe_of(recipe, episodes_per_trial=episodes_per_trial)


def env_for(policy: object, env: EnvSource) -> EnvRecipe:
    """The env's recipe, with what the policy was built for: trials, an action mask, or for an id,
    `make_atari`."""
    members = policy.by_agent if isinstance(policy, PolicyForEachAgent) else {None: policy}
    agent, member = next(iter(members.items()))
    spec = getattr(member, "env_spec", None)
    if not isinstance(spec, EnvSpec):
        return make_env(env)
    sees_frames = spec.observation_space.shape == FRAMES_SHAPE
    is_game = sees_frames and isinstance(env, str) and shows_atari_screen(env, {})
    recipe = make_atari(env) if is_game else make_env(env)
    fits = spec.observation_space.flat_dim == recipe.observation_space.flat_dim
    episodes_per_trial = spec.episodes_in_trial
    if episodes_per_trial and not (fits or recipe.spec.episodes_in_trial):
        recipe = in_trials(recipe, episodes_per_trial)
    if recipe.origin.masked:
        return recipe
    bare = recipe.agent_specs.get(agent, recipe.spec)
    n_added = spec.observation_space.flat_dim - bare.observation_space.flat_dim
    is_mask_added = n_added == bare.action_space.flat_dim and spec.mask_entry()
    return with_action_mask(recipe) if is_mask_added else recipe


def to_be_wrapped(env: str, wrappers: str | Sequence[str]) -> EnvConfig:
    """What `make_env` or `make_atari` takes in place of an id, to put these wrappers around it.

    The bare env is never inspected, since a wrapper may be what makes its spaces usable.
    """
    return replace(config_of(env), wrappers=check_wrappers(wrappers))
