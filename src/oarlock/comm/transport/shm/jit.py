"""Compile the shared-memory kernel once, and load its machine code in every later process without importing numba.

Numba's own cache would cost each rank of each job the import and the set-up of the whole compiler. The cached file is
a SHA-256 digest followed by an object file; its name covers the kernel's source, the processor and LLVM's version.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from oarlock._util.files import locked

_SOURCES = ("protocol.py", "intrinsics.py", "kernel.py", "jit.py")
_ENTRY = "oarlock_run"
_LIBC = ("memmove", "memcpy", "clock_gettime", "sched_yield", "syscall")


def _folders() -> Iterator[Path]:
    """Places for the cache, best first."""
    if chosen := os.environ.get("OARLOCK_CACHE"):
        yield Path(chosen)
    else:
        yield Path(__file__).parent / "__pycache__" / "kernel"
        yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "oarlock"
    with contextlib.suppress(OSError):
        yield Path(tempfile.gettempdir()) / f"oarlock-{os.getuid()}"


def _trusted(path: Path) -> bool:
    """The file will be executed, so nobody may be able to write it who could not write this module."""
    status = path.stat()
    return status.st_uid in (os.getuid(), Path(__file__).stat().st_uid) and not status.st_mode & 0o022


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        if _trusted(path.parent) and _trusted(path):
            content = path.read_bytes()
            if content[:32] == hashlib.sha256(content[32:]).digest():
                return content[32:]
    return None


def _compile(llvm: Any, machine: Any) -> bytes:
    import numba

    from oarlock.comm.transport.shm import kernel

    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    function = numba.cfunc("int64(int64)", **kernel.OPTIONS)(kernel.run)
    module = llvm.parse_assembly(function.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == function.native_name:
            value.name = _ENTRY
        elif not value.is_declaration:
            value.linkage = "internal"
    # With one entry left, LLVM sees that nothing raises, and drops numba's error handling.
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    needed = {f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")}
    if unknown := needed.difference(_LIBC):
        raise RuntimeError(f"numba {numba.__version__} left calls to {sorted(unknown)} in the kernel")
    return machine.emit_object(module)


def _cached(name: str, build: Callable[[], bytes]) -> bytes:
    for folder in _folders():
        if code := _read(folder / name):
            return code
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            if not _trusted(folder):
                continue
            # Ranks start together: one compiles, and the rest sleep here and then read its file.
            with locked(folder), open(os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o644), "r+b") as file:
                if not (code := _read(folder / name)):
                    code = build()
                    file.write(hashlib.sha256(code).digest() + code)
                    file.truncate()
                return code
    return build()


@functools.cache
def load() -> Callable[[Any], int]:
    """The kernel's `run`, which releases the interpreter lock."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    processor, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu=processor, features=features, codemodel="jitdefault", jit=True)
    digest = hashlib.sha256(f"{processor} {features} {llvm.llvm_version_info}".encode())
    for source in _SOURCES:
        digest.update(Path(__file__).with_name(source).read_bytes())
    code = _cached(f"kernel-1-{digest.hexdigest()[:24]}.bin", lambda: _compile(llvm, machine))

    libc = ctypes.CDLL(None)
    for name in _LIBC:
        llvm.add_symbol(name, ctypes.cast(libc[name], ctypes.c_void_p).value)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function = ctypes.CFUNCTYPE(ctypes.c_int)(engine.get_function_address(_ENTRY))
    # The code must outlive every thread that may be inside it, even while the interpreter shuts down.
    engine.detach()
    return function
