"""The metadata.json of older formats."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlkit.checks import InputError
from rlkit.run.arguments import LENGTHS, fixed_part, summarize
from rlkit.run.files import read_json
from rlkit.run.migrations import FORMAT_VERSION
from rlkit.run.nested import Settings

# The entries of `train`'s variant that were no arguments of the algorithm.
_OF_TRAIN = {
    *("algo", "exp_name", "wrapper", "read_as", "vectorized", "action_mask", "episodes_per_trial"),
    *("init_from", "dueling", "per_agent", "env_args", "policy_args", "baseline_args"),
    *("qf_args", "dynamics_args"),
}


def upgrade_metadata(metadata: Settings, variant_file: Path) -> Settings:
    if metadata["format_version"] == 1:
        metadata = metadata | {"run_id": None, "reading_rules": 1}
    if metadata["format_version"] < 3:
        metadata = metadata | {
            "needs_trust": not _is_of_train(metadata, variant_file),
            "eval_env_inherits": ["wrappers", "atari"],  # an id got no more of the training env
        }
        if isinstance(settings := metadata.get("settings"), dict):
            metadata["settings"] = {"console": "table"} | settings
    if isinstance(settings := metadata.get("settings"), dict):
        metadata = metadata | {"settings": {"compiler": "numpy", "n_learners": 1} | settings}
    return metadata | {"format_version": FORMAT_VERSION}


def _is_of_train(metadata: Settings, variant_file: Path) -> bool:
    """Whether the variant is one that `train` wrote, and holds no lambda.

    Only the pickle said so, but `train` wrote all its presets, and they name what it built.
    """
    with suppress(OSError, InputError, KeyError, TypeError, AttributeError):
        variant = read_json(variant_file)
        algorithm = {"mappo": "ppo", "rl2": "ppo"}.get(variant["algo"], variant["algo"])
        algorithm = algorithm.upper().replace("-", "")
        arguments = metadata.get("arguments", variant)
        return (
            metadata.get("algorithm", algorithm) == algorithm
            and variant.keys() - _OF_TRAIN <= arguments.keys()
            and ("baseline" in variant) == ("baseline" in arguments)
            and not variant.keys().isdisjoint(LENGTHS)
            and isinstance(variant["env"], str)
            and variant["policy"] in ("mlp", "gru", "lstm", "conv")
            and "<lambda>" not in json.dumps(variant)
        )
    return False


def comparable_records(earlier: Settings, now: Settings) -> list[Settings]:
    """The identities of two attempts. Formats 1 and 2 have only a summary of the arguments."""
    if "identity" in earlier:
        return [earlier["identity"], now["identity"]]
    return [fixed_part(r["arguments"]) | {"algorithm": r["algorithm"]} for r in (earlier, now)]


def refuse_foreign_snapshot(
    run_dir: Path,
    snapshot: dict[str, Any] | None,
    metadata: Settings,
    has_fixed_arguments: bool = False,
) -> None:
    """Refuse a snapshot that another run wrote.

    Format 1 has no run id, so its snapshot is known by the algorithm's seed, and by the other
    arguments too if nothing can have changed them in training.
    """
    if snapshot is None:
        return
    stored = fixed_part(summarize(snapshot["resume"].get("arguments", {})))
    recorded = metadata.get("arguments", {})
    evidence = [
        f" (its {name} is {stored[name]}, not {recorded[name]})"
        for name in sorted(stored.keys() & recorded.keys())
        if stored[name] != recorded[name] and (has_fixed_arguments or name == "seed")
    ]
    if evidence or snapshot["resume"].get("run_id") != metadata["run_id"]:
        raise InputError(
            f"cannot resume: the snapshot in {run_dir} was written by another run"
            f"{''.join(evidence[:1])}. Put this run's own back; to start from that policy, give "
            "it to a new run as init_from"
        )
