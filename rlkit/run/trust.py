"""What stands in for code, and for the names of code, in a file that is opened without trust."""

from typing import Any

from rlkit._checks import InputError

_ADVICE = "if you trust the file, pass trusted=True (--trusted on the command line)"


class Sealed:
    """Stands in for a user's own object."""

    def __init__(self, type_name: str) -> None:
        self.message = (
            f"this {type_name} is stored as a pickle, which can run code when it is opened; "
            + _ADVICE
        )

    def __repr__(self) -> str:
        return f"<sealed: {self.message!r}>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(vars(self).get("message", name))


class UntrustedText(str):
    """A stored string of the form `module:Name`. It is ordinary text, but makes no env."""


def mark_untrusted(text: str) -> str:
    module, colon, name = text.rpartition(":")
    could_be_imported = colon and not {"/", "\\"} & {*module, name[:1]}  # not a path or a URL
    return UntrustedText(text) if could_be_imported else text


def refuse_untrusted(value: Any) -> None:
    """Call this on whatever is about to name an env or to be passed to one."""
    if isinstance(value, UntrustedText):
        raise InputError(f"the stored text {value!r} names a module to import; {_ADVICE}")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            refuse_untrusted(item)
