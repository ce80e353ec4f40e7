"""Built-in modules, which a snapshot stores as a name, arguments and weights."""

from typing import Any, Self

from torch import nn

from rlkit.envs.spec import EnvSpec
from rlkit.networks.modules import has_hooks
from rlkit.networks.statistics import RunningStats
from rlkit.run.stable_names import stable_name
from rlkit.types import PlainData, Summarized


class BuiltInModule(nn.Module, Summarized, PlainData):
    """A network of rlkit's, whose constructor takes `env_spec` and ends with `_built_with`."""

    _not_saved: tuple[str, ...] = ("_arguments", "_structure")
    env_spec: EnvSpec

    def _built_with(self, **arguments: Any) -> None:
        """Note the constructor's arguments and the layers that it has made."""
        self._arguments = arguments
        self._structure = structure(self)

    def _is_as_built(self) -> bool:
        """Whether its arguments still say what it computes."""
        has_code = any(map(callable, self._arguments.values()))
        return not has_code and structure(self) == self._structure

    def summarize_settings(self) -> dict[str, Any]:
        return {"class": type(self).__name__, **self._arguments}

    def to_plain_data(self) -> dict[str, Any] | None:
        if not self._is_as_built():
            return None
        return {
            "env_spec": self.env_spec,
            "arguments": self._arguments,
            "state": self.state_dict(),
            "frozen": [name for name, stats in _statistics_of(self).items() if stats.frozen],
        }

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        module = cls(plain["env_spec"], **plain["arguments"])
        for name, tensor in module.named_parameters():
            tensor.data = tensor.data.to(plain["state"][name].dtype)
        module.load_state_dict(plain["state"])
        for name, stats in _statistics_of(module).items():
            stats.frozen = stats.frozen or name in plain["frozen"]
        return module


def _statistics_of(module: nn.Module) -> dict[str, RunningStats]:
    return {name: part for name, part in module.named_modules() if isinstance(part, RunningStats)}


def _class_name(cls: type) -> tuple[str, str]:
    return ("rlkit", name) if (name := stable_name(cls)) else (cls.__module__, cls.__name__)


def structure(module: nn.Module) -> list[tuple[object, ...]]:
    """A description of the layers, which changes if a user replaces, adds or hooks one."""
    return [
        (
            name,
            _class_name(type(part)),
            has_hooks(part),
            "forward" in vars(part) or "activate" in vars(part),
            [(key, tuple(weight.shape)) for key, weight in part.named_parameters(recurse=False)],
            [key for key, _ in part.named_buffers(recurse=False)],
            part.nonlinearity if isinstance(getattr(part, "nonlinearity", 0), str) else None,
        )
        for name, part in module.named_modules()
    ]
