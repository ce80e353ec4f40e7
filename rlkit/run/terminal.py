"""Going on when nobody reads the output any more, as after `| head` or a closed terminal."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO, TypeVar

from rlkit.run.platforms import HANGUP, escape_unencodable_output, is_reader_gone
from rlkit.run.signals import handling

_Result = TypeVar("_Result")


class _ClosableStream:
    """A stream that discards what is written to it, once its reader has gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        return self._call(self._stream.write, text)

    def flush(self) -> None:
        self._call(self._stream.flush)

    def _call(self, method: Callable[..., _Result], *arguments: str) -> _Result:
        try:
            return method(*arguments)
        except OSError as error:
            if not is_reader_gone(error):
                raise
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
        return method(*arguments)


@contextmanager
def outliving_the_terminal() -> Iterator[None]:
    escape_unencodable_output()
    streams = {name: getattr(sys, name) for name in ("stdout", "stderr") if getattr(sys, name)}
    wrapped = {name: _ClosableStream(stream) for name, stream in streams.items()}
    vars(sys).update(wrapped)
    try:
        with handling(HANGUP, lambda *_: None):
            yield
    finally:
        vars(sys).update({n: streams[n] for n in streams if getattr(sys, n) is wrapped[n]})
