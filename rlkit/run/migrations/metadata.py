"""The metadata.json of older formats."""

from typing import Any

from rlkit.run.migrations import FORMAT_VERSION


def upgrade_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    if metadata["format_version"] == 1:
        metadata = metadata | {"run_id": None, "reading_rules": 1}
    if metadata["format_version"] < 3:  # an id as `eval_env` got no more of the training env
        metadata = metadata | {"eval_env_inherits": ["wrappers", "atari"]}
    return metadata | {"format_version": FORMAT_VERSION}
