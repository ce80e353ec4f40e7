"""The CPUs and GPUs that the runs of a sweep need, and how many runs there is room for."""

import math
from collections.abc import Collection

from rlkit import logger
from rlkit.checks import InputError, check_float
from rlkit.run.nested import Settings
from rlkit.run.platforms import usable_cores
from rlkit.samplers.backends.cluster import connect, resources_by_node


def check_gpus_per_run(gpus_per_run: float | None, backend: str) -> float | None:
    if gpus_per_run is None:
        return None
    if backend != "ray":
        raise InputError("only Ray reserves GPUs, so gpus_per_run needs backend='ray'")
    return check_float("gpus_per_run", gpus_per_run, at_least=0.001, at_most=1)


def gpus_for(variant: Settings, gpus_per_run: float | None) -> float:
    """The share of a GPU that a run reserves on Ray, even if its variant names no device."""
    if "device" not in variant:
        return gpus_per_run or 0
    kind, _, index = str(variant["device"]).partition(":")
    if kind not in ("cpu", "cuda") or index not in ("", "0"):
        raise InputError(
            f"on Ray a run sees only the GPU that it is given, so device must be 'cpu' or "
            f"'cuda', not {variant['device']!r}"
        )
    return (gpus_per_run or 1) if kind == "cuda" else 0


def room_here(n_parallel: int) -> int:
    return max(1, usable_cores() // n_parallel)


def room_on_ray(n_parallel: int, gpu_shares: Collection[float]) -> int:
    """Count the runs that fit at once. Refuse one that fits nowhere, as Ray would just wait."""
    nodes = [(int(node.get("CPU", 0)), node.get("GPU", 0)) for node in resources_by_node()]
    if n_parallel > (most_cpus := max(n_cpus for n_cpus, _ in nodes)):
        raise InputError(
            f"each run needs {n_parallel} CPUs on one node, but the Ray cluster's largest has "
            f"{most_cpus}; lower n_parallel"
        )

    def room(share: float) -> int:
        return sum(
            int(min(n_cpus // n_parallel, n_gpus * math.floor(1 / share) if share else math.inf))
            for n_cpus, n_gpus in nodes
        )

    if not room(max(gpu_shares)):
        raise InputError(
            f"a run on 'cuda' needs a GPU, but no node of the Ray cluster has one together with "
            f"the CPUs for n_parallel={n_parallel}"
        )
    free = connect().available_resources()
    for kind, needed in ("CPU", n_parallel), ("GPU", max(gpu_shares)):
        if free.get(kind, 0) < needed:
            logger.log(f"Other work holds the Ray cluster's {kind}s; the runs will wait for them")
    return room(min(gpu_shares))
