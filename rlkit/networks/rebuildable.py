"""Built-in modules, which a snapshot stores as a name, arguments and weights."""

from typing import Any, Self

from torch import nn

from rlkit.envs.spec import EnvSpec
from rlkit.networks.modules import has_hooks
from rlkit.run.stable_names import stable_name
from rlkit.types import PlainData, Summarized


class StockModule(nn.Module, Summarized, PlainData):
    _not_saved: tuple[str, ...] = ("_arguments", "_structure")
    env_spec: EnvSpec

    def _built_with(self, **arguments: Any) -> None:
        """Call this last in a constructor."""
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
            "adaptation": vars(self).get("adaptation_settings"),
            "frozen": [name for name, part in self.named_modules() if vars(part).get("frozen")],
        }

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        module = cls(plain["env_spec"], **plain["arguments"])
        for name, tensor in module.named_parameters():
            tensor.data = tensor.data.to(plain["state"][name].dtype)
        module.load_state_dict(plain["state"])
        for name in plain["frozen"]:
            vars(module.get_submodule(name))["frozen"] = True
        if plain["adaptation"]:
            vars(module)["adaptation_settings"] = plain["adaptation"]
        return module


def _class_name(cls: type) -> tuple[str, str]:
    return ("rlkit", name) if (name := stable_name(cls)) else (cls.__module__, cls.__name__)


def structure(module: nn.Module) -> list[Any]:
    """Differs from its earlier value once a user has replaced, added or hooked a part."""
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
