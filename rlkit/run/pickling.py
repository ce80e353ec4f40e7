"""cloudpickle, mended for envs that would otherwise be rebuilt from their arguments."""

import io
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # gymnasium's EzPickle stores constructor arguments alone, so a copy would lose the
        # physics, edits to the model and attributes set later. Store the attributes instead.
        if getattr(type(obj).__getstate__, "__qualname__", "") == "EzPickle.__getstate__":
            set_state = lambda copy, state: copy.__dict__.update(state)  # noqa: E731
            return object.__new__, (type(obj),), vars(obj), None, None, set_state
        return super().reducer_override(obj)


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()
