"""The runs of a sweep: each variant with each seed, under a name that depends on them alone."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rlkit.checks import InputError, check_int
from rlkit.experiment.variants import VariantGenerator, within_limit
from rlkit.run.arguments import fixed_part, summarize
from rlkit.run.nested import Settings, leaves

Variants = Mapping[str, Any] | Iterable[Mapping[str, Any]] | VariantGenerator
_LONGEST_NAME = 160


class Entry(NamedTuple):
    name: str
    variant: Settings
    seed: int


def list_entries(variants: Variants, seeds: Iterable[int] | None) -> list[Entry]:
    """Pair each variant with each seed, and name the runs. The seed varies fastest."""
    listed = list_variants(variants)
    if seeds is not None:
        if (
            isinstance(seeds, str)
            or not isinstance(seeds, Iterable)
            or not (seeds := within_limit(seeds))
        ):
            raise InputError(f"seeds must be a list such as [1, 2, 3], not {seeds!r}")
        if any("seed" in variant for variant in listed):
            raise InputError("give seeds, or a key 'seed' in the variants, not both")
    pairs = within_limit(
        (variant, check_int("a seed", seed, at_least=0))
        for variant in listed
        for seed in seeds or [variant.get("seed", 1)]
    )
    # A name leaves out what a resume may change, so that a longer sweep finds its runs again.
    short = [_name(fixed_part(summarize(variant)), seed) for variant, seed in pairs]
    counts = Counter(short)
    entries = [
        Entry(name if counts[name] == 1 else _name(summarize(variant), seed), variant, seed)
        for name, (variant, seed) in zip(short, pairs, strict=True)
    ]
    taken = set()
    for entry in entries:
        if entry.name.casefold() in taken:  # some file systems ignore case
            raise InputError(
                f"two runs would share the directory {entry.name}; remove the repeat, or add a "
                "key whose number or text tells the variants apart"
            )
        taken.add(entry.name.casefold())
    return entries


def list_variants(variants: Variants) -> list[Settings]:
    if isinstance(variants, Mapping):
        grid = VariantGenerator()
        for key, values in variants.items():
            grid.add(key, values)
        variants = grid
    if isinstance(variants, VariantGenerator):
        variants = variants.variants()
    listed = within_limit(variants) if isinstance(variants, Iterable) else [variants]
    if not all(isinstance(variant, Mapping) for variant in listed):
        raise InputError(
            "variants must be a dict of lists, a list of dicts or a VariantGenerator, "
            f"not {variants!r}"
        )
    if not listed:
        raise InputError("there are no variants to run")
    return [dict(variant) for variant in listed]


def _text(value: object) -> str:
    if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        return "x".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _name(summary: Settings, seed: int) -> str:
    """Name a run's directory, as in `hidden_sizes=64x64,step_size=0.01,seed=1`."""
    named = sorted(leaves(summary), key=lambda leaf: leaf[0])
    parts = [(".".join(keys), _text(value)) for keys, value in named if keys != ("seed",)]
    whole = ",".join(map("=".join, parts))
    name = ",".join("=".join(re.sub(r"[^\w.+-]+", "_", w, flags=re.A) for w in p) for p in parts)
    name = name.lstrip(".-")[:_LONGEST_NAME]
    if name != whole:  # what was cut or replaced must still tell runs apart
        name += "-" + hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:8]
    return f"{name},seed={seed}".lstrip(",")
