"""Machine code for a kernel's source: from the disk, or else compiled and stored there.

A file is named for all that its code depends on, and begins with a checksum. One that is missing or
damaged is made again, and the code takes the same way into memory in either case. Loading needs
only LLVM. Numba runs in a short-lived process of its own, so a run does not keep its memory.
"""

import ctypes
import hashlib
import json
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rlkit.tracing.marks import Untraceable

_KERNELS = Path(__file__).with_name("kernels.py")
_CHECKSUM_BYTES = 32
loaded: dict[str, int] = {}  # by each source, the address of the `kernel` that it defines


def load_kernels(sources: Iterable[str]) -> None:
    """Bring these into `loaded`. A source may use the names of kernels.py."""
    if not (missing := sorted(set(sources) - loaded.keys())):
        return
    llvm, engine, target = _llvm()
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    paths = {
        source: Path(os.path.expanduser(root), "rlkit", f"kernel_{_digest(target + source)}")
        for source in missing
    }
    codes = {source: _read(path) for source, path in paths.items()}
    for source, text, name in _compiled([source for source in missing if not codes[source]]):
        codes[source] = code = _machine_code(text, name, paths[source].name)
        with suppress(OSError):  # a cache that cannot be written only costs time
            _write(paths[source], code)
    for source, path in paths.items():
        engine.add_object_file(llvm.ObjectFileRef.from_data(codes[source]))
        engine.finalize_object()
        loaded[source] = engine.get_function_address(path.name)


@cache
def kernel_function(source: str) -> Callable[[Any, int], int]:
    """A loaded kernel that Python can call. Other threads run meanwhile."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
    return signature(loaded[source])


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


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


def _compiled(sources: list[str]) -> list[list[str]]:
    """Each source with its LLVM code, and the kernel's name in that."""
    if not sources:
        return []
    env = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    env["NUMBA_OPT"] = "0"  # Numba would optimise each kernel several times
    command, given = [sys.executable, "-P", str(_KERNELS)], json.dumps(sources)
    done = subprocess.run(command, input=given, env=env, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(f"Numba failed; try compiler='numpy'. It said:\n{done.stderr}")
    if None in (results := json.loads(done.stdout)):
        raise Untraceable("Numba cannot compile one of its formulas")
    return results


def _machine_code(text: str, name: str, new_name: str) -> bytes:
    module = (llvm := _llvm()[0]).parse_assembly(text)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != name:
            symbol.linkage = "internal"
    module.get_function(name).name = new_name
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = True
    passes = llvm.create_pass_builder(machine := _machine(), options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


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
    code = _KERNELS.read_bytes(), Path(__file__).read_bytes()
    return llvm, engine, _digest(repr((processor, version("numba"), version("llvmlite"), code)))
