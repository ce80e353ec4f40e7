"""Making an algorithm its run's own: a resume compares it with the record, which then follows."""

from typing import Any

from rlkit.checks import InputError
from rlkit.run.arguments import LENGTHS, OFFLINE_LENGTH, SCHEDULE_LENGTH, changes_between, summarize
from rlkit.run.context import current
from rlkit.run.directory import RunDirectory
from rlkit.run.migrations.metadata import comparable_records, refuse_foreign_snapshot
from rlkit.run.stable_names import is_ours
from rlkit.training.identity import identity_of, without_chance
from rlkit.training.learners import refuse_other_identities
from rlkit.training.progress import Counters, RunLength, is_reached


class Compared(BaseException):
    """Ends a launcher that was called only to compare what it builds with a finished run."""


def claim_run(
    run: RunDirectory,
    algo: Counters,
    arguments: dict[str, Any],
    length: RunLength,
    has_callbacks: bool,
) -> None:
    """Accept the run's one `train()`, if it is the one that the earlier attempt made.

    Call this before the algorithm's state is restored.
    """
    if run.trained:
        raise InputError(
            "a run has one train(); to go on from its policy, start another run "
            "that calls load_policy"
        )
    run.trained = True
    earlier = dict(run.metadata)
    record: dict[str, Any] = {"algorithm": type(algo).__name__, "arguments": summarize(arguments)}
    record["identity"] = identity_of(algo, arguments)
    if (learners := current().learners).are_pooling:
        refuse_other_identities(run, record["identity"], arguments, learners)
    if "algorithm" in earlier:
        old, new = comparable_records(earlier, record)
        # An argument that a later version adds is no change.
        changes = changes_between(old, {name: new[name] for name in new if name in old})
        changes = {} if learners.rank else without_chance(changes, arguments)
        run.note_changes(learners.broadcast(changes, "the changes"))  # the record is learner 0's
        if is_ours(type(algo)) and not (has_callbacks or run.has_changed):
            refuse_foreign_snapshot(run.path, run.snapshot, earlier, has_fixed_arguments=True)
    if run.only_compares:
        raise Compared
    run.metadata.update(record)
    built = length.horizon
    if run.has_presets and (span := run.variant.get(SCHEDULE_LENGTH)):
        length.horizon = span.get("n_itr"), span.get("n_timesteps")
    if run.resumed:
        before = tuple(map(earlier.get("arguments", {}).get, LENGTHS))
        run.on_start.insert(0, lambda: _record_length(run, algo, built, before, length.horizon))


_Length = tuple[Any, ...]  # n_itr and n_timesteps


def _record_length(
    run: RunDirectory, algo: Counters, built: _Length, before: _Length, horizon: _Length
) -> None:
    """Put the length that the run has from now on into its variant.

    `built` is the length that the launcher gave the algorithm, and `before` the last attempt's.
    """
    length: _Length = algo.n_itr, algo.n_timesteps
    if is_reached(done := (algo.current_itr, algo.total_env_steps), length):
        # A resume that asks for less than has been done does not make the run shorter.
        length = before if is_reached(done, before) else (algo.current_itr, None)
    run.metadata["arguments"].update(zip(LENGTHS, length, strict=True))
    if offline_updates := getattr(algo, OFFLINE_LENGTH, None):
        run.metadata["arguments"][OFFLINE_LENGTH] = offline_updates
        if OFFLINE_LENGTH in run.variant and (
            run.has_presets or OFFLINE_LENGTH in current().length
        ):
            run.variant[OFFLINE_LENGTH] = offline_updates
    stated = {name: run.variant[name] for name in LENGTHS if run.variant.get(name) is not None}
    is_the_algorithms = stated and stated.items() <= _by_name(built).items()
    if length != built and (run.has_presets or is_the_algorithms):
        run.variant = {k: v for k, v in run.variant.items() if k not in LENGTHS} | _by_name(length)
    if run.has_presets:
        run.variant.pop(SCHEDULE_LENGTH, None)
        if tuple(horizon) != length:
            run.variant[SCHEDULE_LENGTH] = _by_name(horizon)


def _by_name(length: _Length) -> dict[str, int]:
    return {name: int(limit) for name, limit in zip(LENGTHS, length, strict=True) if limit}
