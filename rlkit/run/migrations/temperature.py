"""SAC's temperature, which format 2 holds only among the state for a resume."""

import math
from contextlib import suppress
from typing import Any


def with_temperature(content: dict[str, Any]) -> dict[str, Any]:
    """The encoded content of a snapshot of format 2, with the entry that a warm start reads."""
    with suppress(KeyError, TypeError, AttributeError):  # it is another algorithm's
        states = content["resume"]["state"]["attributes"]["data"]["states"]
        temperature = math.exp(states["self.log_temperature"]["state"].item())
        if "critics" in content["params"]:
            return content | {"params": {"temperature": temperature} | content["params"]}
    return content
