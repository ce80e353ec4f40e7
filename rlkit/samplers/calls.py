"""What `sampler.call` and `sampler.set` have done to the envs, which a resume does again."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import Any

from rlkit.envs.copies.held import Message

_SMALL_BYTES = 1024


class CallHistory:
    """The messages in their order. One that is no longer needed leaves None in its place.

    A running episode is restored by replaying it, and so needs the values that were set during it.
    Small ones, such as a curriculum's level, are kept for that long. Of a large one only the last
    is kept, and it stands in for the earlier ones.
    """

    def __init__(
        self, messages: Iterable[Message] = (), sets: dict[str, list[int]] | None = None
    ) -> None:
        self.messages = list(messages)
        self.sets = {name: list(places) for name, places in (sets or {}).items()}
        self.call_bytes = sum(len(self.messages[place] or b"") for place in self._call_places())

    def _call_places(self) -> list[int]:
        set_places = set(chain(*self.sets.values()))
        return [i for i, message in enumerate(self.messages) if message and i not in set_places]

    def as_dict(self) -> dict[str, Any]:
        sets = {name: list(places) for name, places in self.sets.items()}
        return {"messages": list(self.messages), "sets": sets}

    def add(self, message: Message, attribute: str | None = None) -> None:
        """Note a call, or with `attribute` a set."""
        self.messages.append(message)
        if attribute is None:
            self.call_bytes += len(message or b"")
        else:
            places = self.sets.setdefault(attribute, [])
            places.append(len(self.messages) - 1)
            if len(places) > 1 and not self._is_small(places[-2]):
                self._keep(places, [place for place in places[:-1] if self._is_small(place)])

    def _is_small(self, place: int) -> bool:
        return len(self.messages[place] or b"") <= _SMALL_BYTES

    def _keep(self, places: list[int], needed: list[int]) -> None:
        """Drop the other values but the last. The attribute is still first set where it was."""
        kept = {place: self.messages[place] for place in (*needed, places[-1])}
        kept = {places[0]: next(iter(kept.values()))} | kept
        for place in places:
            self.messages[place] = kept.get(place)
        places[:] = kept

    def forget_unneeded(self, env_states: Sequence[dict[str, Any]]) -> None:
        """Drop the values that no running episode, call or task of these envs has seen."""
        starts = (state["record"]["first_call"] for state in env_states if state["record"])
        oldest_episode = min(starts, default=len(self.messages))
        tasks = [state["task"][0] for state in env_states if state["task"]]
        readers = sorted(self._call_places() + tasks)
        for places in self.sets.values():
            needed = [
                place
                for place, replaced in pairwise(places)
                if self._is_small(place)
                and (
                    replaced >= oldest_episode
                    or bisect_left(readers, place + 1) < bisect_left(readers, replaced + 1)
                )
            ]
            self._keep(places, needed)
