"""What a run says about its env: how observations are read, and which actions it cannot reach."""

import numpy as np
from numpy.typing import ArrayLike

from rlkit.arrays import on_host
from rlkit.checks import InputError
from rlkit.data.paths import PathBatch
from rlkit.envs.bounds import real_ranges
from rlkit.envs.observation_layout import Entry, for_convolutions
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import EnvSpec
from rlkit.networks.encoders.conv import ConvNet
from rlkit.networks.encoders.custom import EncoderNet, has_encoder
from rlkit.networks.policies.built_in import BuiltInPolicy
from rlkit.networks.policies.per_agent import AgentPolicies, policies_in
from rlkit.networks.policies.stochastic import StochasticPolicy, seen_spec
from rlkit.types import Policy


def describe_observations(policy: Policy, env: EnvRecipe) -> str:
    """Say in one line what each entry of the observation is, and what the policy does with it."""
    if env.own_specs and isinstance(policy, AgentPolicies):
        each = (f"for {a}, {_reading(policy[a], spec)}" for a, spec in env.agent_specs.items())
        return f"Observations are read as follows: {'; '.join(each)}"
    return f"Observations are read as {_reading(policies_in(policy)[0], env.spec)}"


def _reading(member: Policy, spec: EnvSpec) -> str:
    seen = spec
    scales_pixels = standardises = encodes = False
    if isinstance(member, StochasticPolicy):
        spec, seen, standardises = member.env_spec, seen_spec(member), member.obs_stats is not None
        scales_pixels, encodes = _scales_pixels(member), has_encoder(member)
    entries = seen.observation_entries()
    by_name = {e.name: e for e in (for_convolutions(entries) if scales_pixels else entries)}
    texts = []
    for entry in spec.observation_entries():
        text = "not seen"
        if entry.name in by_name or entry.kind == "mask":  # a mask applies even if it is not seen
            text = _describe(by_name.get(entry.name, entry), scales_pixels, standardises, encodes)
        texts.append(f"{entry.name}: {text}")
    texts += ["then passed to the policy's encoder"] * encodes
    return "; ".join(texts)


def _scales_pixels(policy: StochasticPolicy) -> bool:
    """Whether the policy scales pixels, as convolutions and an encoder in their place do."""
    return any(
        isinstance(module, ConvNet) or (isinstance(module, EncoderNet) and module.scales_pixels)
        for module in policy.modules()
    )


def _describe(entry: Entry, scales_pixels: bool, standardises: bool, encodes: bool) -> str:
    if entry.kind == "discrete":
        return f"discrete, in {entry.space.flat_dim} columns"
    if not entry.is_real:
        return "text, ignored" if entry.kind == "text" else "a mask of the actions"
    words, layout = [f"{entry.kind} {entry.space.shape}"], entry.layout
    if scales_pixels and not encodes and layout and entry.kind == "image":
        place = "first" if layout.channels_first else "last"
        noun = "channel" if layout.channels == 1 else "channels"
        words += [f"{layout.frames} frames"] * (layout.frames > 1)
        words += [f"{layout.channels} {noun} {place}"] * (len(entry.space.shape) > 2)
        words.append("convolved")
    elif entry.kind != "vector":
        words.append("flattened")
    if scales_pixels and layout and entry.is_scaled_by_bounds:
        words += [f"less {_by_channel(layout.offset)}"] * bool(np.any(layout.offset))
        words.append(f"divided by {_by_channel(np.reciprocal(layout.scale))}")
    else:
        words.append("standardised" if standardises else "not scaled")
    return ", ".join(words)


def _by_channel(numbers: ArrayLike) -> str:
    text = ", ".join(f"{number:g}" for number in np.ravel(numbers))
    return f"({text})" if np.ndim(numbers) else text


def refuse_unreachable_actions(policy: Policy, paths: PathBatch) -> None:
    """Refuse a built-in Gaussian that cannot explore an action's range, and so could not learn.

    `paths` are the run's first. A Gaussian begins at 0, unless its weights were set.
    """
    arguments = policy.summarize_settings() if isinstance(policy, BuiltInPolicy) else {}
    if "init_std" not in arguments or not paths:
        return
    assert isinstance(policy, BuiltInPolicy)
    space, std = policy.action_space, arguments["init_std"]
    centre, radius = real_ranges(space)
    if arguments.get("normalize_actions"):
        if np.any((radius > 0) & (radius < 10 * np.spacing(abs(centre).astype(np.float32)))):
            raise InputError(
                f"a policy acts in float32, which has too few values within {space}; train on "
                "normalize(env), or shift that range towards 0 in a wrapper"
            )
        return
    actions = on_host(paths.steps["actions"])
    real = np.hstack([actions[:, columns] for kind, columns in space.parts() if kind == "real"])
    is_far = (radius > 0) & (abs(centre) - radius > 3 * std)
    if np.any(is_far & (abs(real - centre) > radius).all(0)):
        raise InputError(
            f"{type(policy).__name__} begins with actions of about 0 ± {std:g}, which are all "
            f"clipped to one bound of {space}, so it could not learn; give the policy "
            "normalize_actions=True, or train on normalize(env)"
        )
