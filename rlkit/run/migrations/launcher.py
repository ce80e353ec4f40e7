"""The launcher.pkl of older formats."""

from typing import Any

from rlkit.run.migrations.pickles import upgrade_pickle


def upgrade_launcher(launcher: dict[str, Any]) -> dict[str, Any]:
    version = launcher.get("format_version", 1)
    registry = {
        name: tuple(part and upgrade_pickle(part, version) for part in registration)
        for name, registration in launcher["registry"].items()
    }
    return launcher | {"call": upgrade_pickle(launcher["call"], version), "registry": registry}
