"""Joining a Ray cluster, or starting one on this machine."""

import atexit
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlkit.checks import InputError, import_extra
from rlkit.run.platforms import with_variables
from rlkit.run.seeds import isolated_globals
from rlkit.run.signals import keeping_handler


def connect() -> Any:
    """The module `ray`, connected: as it was, or to `RAY_ADDRESS`, or to a new local cluster."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    if address == "local" and "ray" not in sys.modules:
        # Ray reads this on import. It then binds to 127.0.0.1, not to an outward address.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Ray must neither draw from the run's generators nor take over its response to SIGTERM.
    with isolated_globals(), keeping_handler(signal.SIGTERM):
        ray = import_extra("ray")
        if ray.is_initialized():
            return ray
        if address != "local":
            try:
                ray.init(address=address)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"cannot join Ray at RAY_ADDRESS={address}: {error}") from error
            return ray
        real_home = {"env_vars": {"HOME": str(Path.home())}}
        with _keeping_to_this_machine():
            ray.init(address="local", include_dashboard=False, runtime_env=real_home)
    return ray


@contextmanager
def _keeping_to_this_machine() -> Iterator[None]:
    """Even with usage statistics off, Ray's services ask cloud metadata addresses where they are,
    unless their home holds a cluster's configuration. So they get a home that has an empty one."""
    home = Path(tempfile.mkdtemp(prefix="rlkit-ray-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    changes = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    changes["RAY_USAGE_STATS_ENABLED"] = "0"
    if not os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        changes["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # actors would look in the real home
    with with_variables(changes):
        yield


def resources_by_node() -> list[dict[str, float]]:
    return [node["Resources"] for node in connect().nodes() if node["Alive"]]


def cpus_by_node() -> list[int]:
    return [int(resources.get("CPU", 0)) for resources in resources_by_node()]


def check_cpus(n_workers: int) -> None:
    """Ray itself would wait for ever."""
    if n_workers > (n_cpus := sum(cpus_by_node())):
        raise InputError(
            f"{n_workers} workers need a CPU each, but the Ray cluster has {n_cpus}; "
            "lower n_parallel, or add nodes"
        )
