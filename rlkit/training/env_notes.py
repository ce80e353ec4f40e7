"""What a run says about its env: how observations are read, and what may keep it from learning."""

from typing import Any

import numpy as np

from rlkit.envs.bounds import real_ranges
from rlkit.envs.reading import MASK_NAMES, Entry, for_convolutions
from rlkit.envs.recipe import EnvRecipe
from rlkit.logger.text import warn
from rlkit.policies.built_in import BuiltInPolicy
from rlkit.policies.encoders.conv import ConvNet
from rlkit.policies.encoders.custom import EncoderNet, has_encoder
from rlkit.policies.per_agent import policies_in
from rlkit.policies.stochastic import StochasticPolicy, seen_spec
from rlkit.types import Path, Policy


def describe_reading(policy: Policy, env: EnvRecipe) -> str:
    """One line on what each entry of the observation is, and what the policy does with it."""
    member = policies_in(policy)[0]
    spec = seen = env.spec
    scales_pixels = standardises = encodes = False
    if isinstance(member, StochasticPolicy):
        spec, seen, standardises = member.env_spec, seen_spec(member), member.obs_stats is not None
        scales_pixels, encodes = _scales_pixels(member), has_encoder(member)
    entries = seen.__rlkit_reading__()
    by_name = {e.name: e for e in (for_convolutions(entries) if scales_pixels else entries)}
    texts = []
    for entry in spec.__rlkit_reading__():
        text = "not seen"
        if entry.name in by_name or entry.kind == "mask":  # a mask applies even if it is not seen
            text = _describe(by_name.get(entry.name, entry), scales_pixels, standardises, encodes)
        texts.append(f"{entry.name}: {text}")
    texts += ["then passed to the policy's encoder"] * encodes
    return f"Observations are read as {'; '.join(texts)}"


def _scales_pixels(policy: StochasticPolicy) -> bool:
    """Convolutions do, and so does an encoder that takes their place."""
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


def _by_channel(numbers: Any) -> str:
    text = ", ".join(f"{number:g}" for number in np.ravel(numbers))
    return f"({text})" if np.ndim(numbers) else text


def warn_of_unreached_actions(policy: Policy) -> None:
    """A built-in Gaussian begins at 0, and explores a few standard deviations around it."""
    arguments = policy.__rlkit_summary__() if isinstance(policy, BuiltInPolicy) else {}
    if "init_std" not in arguments:
        return
    assert isinstance(policy, BuiltInPolicy)
    std, (centre, radius) = arguments["init_std"], real_ranges(policy.action_space)
    reach = max(std, 1.0)  # a smaller standard deviation is the user's choice
    if arguments.get("normalize_actions"):
        if np.any(radius < 10 * np.spacing(abs(centre).astype(np.float32))):
            warn(
                f"a policy acts in float32, which has too few values within {policy.action_space}; "
                "train on normalize(env), or shift that range towards 0 in a wrapper"
            )
    elif np.any((abs(centre) > 3 * reach) | (radius >= 10 * reach) | (radius < min(std, 1) / 20)):
        warn(
            f"{type(policy).__name__} begins with actions of about 0 ± {std:g}, which do not suit "
            f"the bounds of {policy.action_space}; give the policy normalize_actions=True, or "
            "train on normalize(env)"
        )


def warn_of_misscaled_images(policy: Policy, paths: list[Path]) -> None:
    """A convolutional network trusts an image's bounds, which a wrapper may have left stale."""
    member = policies_in(policy)[0]
    if not (paths and isinstance(member, StochasticPolicy) and _scales_pixels(member)):
        return
    seen = {entry.name for entry in seen_spec(member).__rlkit_reading__()}
    for entry in for_convolutions(member.env_spec.__rlkit_reading__()):
        if entry.layout and entry.is_scaled_by_bounds and entry.name in seen:
            pixels = [path["observations"][:, entry.columns] for path in paths]
            low, high = float(min(map(np.min, pixels))), float(max(map(np.max, pixels)))
            bounds = float(entry.space.low.min()), float(entry.space.high.max())
            if high > low and not 0.01 < (high - low) / (bounds[1] - bounds[0] or 1) < 10:
                warn(
                    f"{entry.name} is scaled by its bounds, {bounds[0]:g} to {bounds[1]:g}, but in "
                    f"the first batch its values run from {low:g} to {high:g}; if they stay so, "
                    "give its Box bounds that fit them, or the policy may learn little from it"
                )


def warn_of_unheeded_mask(env: EnvRecipe, paths: list[Path]) -> None:
    if env.spec.__rlkit_mask__() or all(part.kind == "real" for part in env.action_space.parts()):
        return
    is_in_infos = any(name in path.get("env_infos", ()) for path in paths for name in MASK_NAMES)
    if is_in_infos or env.__rlkit_has_mask_method__():
        warn(
            f"{env.origin.name} has an action mask in its {'infos' if is_in_infos else 'methods'}, "
            "which the policy does not see, so it takes barred actions too; train on "
            "with_action_mask(env), or pass --action-mask to rlkit train"
        )
