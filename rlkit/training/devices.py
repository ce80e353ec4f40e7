"""Where the networks learn."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from rlkit.checks import InputError, check_choice
from rlkit.tracing.gpu_settings import tf32_switches, with_bfloat16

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
    """Give a GPU's products this precision, and have its results repeat exactly.

    With "bfloat16", the products that are not `lowered` are TF32. A CPU always computes in float32.
    """
    if device.type != "cuda":
        yield
        return
    matmul, cudnn, is_tf32 = (
        torch.backends.cuda.matmul,
        torch.backends.cudnn,
        precision != "float32",
    )
    # torch has an old and a new switch for TF32, and refuses to read the old if the two disagree.
    flags: list[tuple[Any, str, object]] = [(x, "allow_tf32", is_tf32) for x in (matmul, cudnn)]
    flags += [(x, "fp32_precision", "tf32" if is_tf32 else "ieee") for x in tf32_switches()]
    flags += (cudnn, "deterministic", True), (cudnn, "benchmark", False)
    before = [(owner, name, _flag(owner, name)) for owner, name, _ in flags]
    try:
        for flag in flags:
            setattr(*flag)
        # Autograd sums gradients in the order in which it made their nodes, and each thread counts
        # for itself. With a thread for the GPU, a second derivative would change after a resume.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, with_bfloat16(precision == "bfloat16"):
            yield
    finally:
        for flag in before:
            setattr(*flag)


def _flag(owner: object, name: str) -> object:
    try:
        return getattr(owner, name)
    except RuntimeError:  # the caller has set only the new switch, so the old has its default
        return owner is torch.backends.cudnn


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
