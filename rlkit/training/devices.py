"""Where the networks learn."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from rlkit.checks import InputError, check_choice

_Part = TypeVar("_Part")


def check_device(device: str | torch.device) -> torch.device:
    try:
        checked = torch.device(device)
    except (RuntimeError, TypeError):
        checked = None
    if checked is None or checked.type not in ("cpu", "cuda"):
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if checked.type == "cuda" and (checked.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {device!r}, but torch sees {torch.cuda.device_count()} GPUs")
    return checked


def check_precision(precision: str) -> str:
    return check_choice("precision", precision, ("float32", "tf32", "bfloat16"))


@contextmanager
def computing_on(device: torch.device, precision: str) -> Iterator[None]:
    yield


def on_device(part: _Part, device: torch.device) -> _Part:
    """Move a policy or a baseline that is a torch module, with any optimizer that it holds."""
    if isinstance(part, torch.nn.Module):
        devices = [weight.device for weight in part.parameters()]
        part.to(device)
        if devices != [weight.device for weight in part.parameters()]:
            for held in (value for module in part.modules() for value in vars(module).values()):
                if isinstance(held, torch.optim.Optimizer):
                    held.load_state_dict(held.state_dict())  # this moves its state to its weights
    return part
