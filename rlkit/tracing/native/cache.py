"""Machine code for a kernel's source: from the disk, or else compiled and stored there.

A file is named for all that its code depends on, and begins with a checksum. One that is missing or
damaged is made again, and the code takes the same way into memory in either case. Loading needs
only LLVM, so a run that finds all its kernels never imports Numba.
"""

import ctypes
import hashlib
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(root), "rlkit")


@cache
def kernel_address(source: str) -> int:
    """The address of the `kernel` that the source defines, with the names of kernels.py."""
    llvm, engine, target = _llvm()
    name = "kernel_" + hashlib.sha256((target + source).encode()).hexdigest()[:32]
    path = cache_folder() / name
    if not (code := _read(path)):
        code = _compiled(source, name)
        with suppress(OSError):  # a cache that cannot be written only costs time
            _write(path, code)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name)


@cache
def kernel_function(source: str) -> Callable[[Any, int], int]:
    """A kernel that Python can call. Other threads run meanwhile."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
    return signature(kernel_address(source))


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(path, code := stored[_CHECKSUM_BYTES:]):
            return code
    return None


def _write(path: Path, code: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{secrets.token_hex(8)}")  # another run may write it too
    temporary.write_bytes(_checksum(path, code) + code)
    temporary.replace(path)


def _compiled(source: str, name: str) -> bytes:
    from rlkit.tracing.native.kernels import compiled

    text, its_name = compiled(source)
    module = _llvm()[0].parse_assembly(text)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != its_name:
            symbol.linkage = "internal"
    module.get_function(its_name).name = name
    return _machine().emit_object(module)


def _machine() -> Any:
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features().flatten()
    return llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), features, opt=3, jit=True
    )


@cache
def _llvm() -> tuple[Any, Any, str]:
    """LLVM, the engine that holds the loaded code, and what that depends on besides its source."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    processor = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    settings = [item for item in settings if item[0] != "NUMBA_CACHE_DIR"]
    code = [Path(__file__).with_name(name).read_bytes() for name in ("kernels.py", "cache.py")]
    return llvm, engine, repr((processor, version("numba"), version("llvmlite"), settings, code))
