"""What `oarlock run` starts for each rank: the user's script, as `python` would run it, with a failure shown once.

This file is run by path, and imports only the standard library, so the script decides what loads and in which order.
Ranks leave marker files in OARLOCK_RUN_FOLDER: `rank-R` (a process id), `raised-R`, `exited-R` (the status
given to `sys.exit`), and `failed`, which the first to raise creates. A parameter server whose rows have replicas
leaves `spare-R` (its rank in RPC), and workers that have given one up leave `lost-` with that number.
"""

import os
import sys

if __name__ == "__main__" and not sys.flags.safe_path:
    del sys.path[0]  # this folder, whose modules would hide the standard library's

import builtins
import contextlib
import ctypes
import importlib.machinery
import runpy
import signal
import types

_PR_SET_PDEATHSIG = 1
_FOLLOWS_ANOTHER = ("CommError", "DistError", "DistNetworkError", "DistBackendError")


def _mark(name: str, text: str = "", mode: str = "w") -> bool:
    """False if the marker is to be created and exists. A folder that has gone is no reason to hide an error."""
    try:
        with open(os.path.join(_folder, name), mode) as file:
            file.write(text)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def _prepare() -> None:
    if sys.platform == "linux":
        # Ranks have sessions of their own, so nothing else would end them if the launcher were killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if not os.path.exists(f"/proc/{os.environ['OARLOCK_RUN_LAUNCHER']}") and os.path.exists("/proc/self"):
            sys.exit(1)
    if attempt := os.environ.get("OARLOCK_RUN_ATTEMPT"):
        os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["TORCHELASTIC_MAX_RESTARTS"] = attempt.split()
    elif os.environ["LOCAL_RANK"] == "0":
        # Across hosts the agent restarts ranks by itself, and the new ones may report again.
        with contextlib.suppress(OSError):
            os.remove(os.path.join(_folder, "failed"))
    _mark(f"rank-{_rank}", str(os.getpid()))
    # Unbuffered, `print` writes a line in pieces, and the lines of different ranks mix.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(write_through=False, line_buffering=True)  # type: ignore[union-attr]


def _execute(kind: str, target: str) -> None:
    if kind == "module":
        sys.path.insert(0, os.getcwd())
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif os.path.isdir(target) or target.endswith((".zip", ".pyz", ".pyc")):
        runpy.run_path(target, run_name="__main__")
    else:
        # Unlike runpy's, this module stays `__main__` for threads and exit handlers that outlast the script's body.
        path = os.path.abspath(target)
        module = sys.modules["__main__"] = types.ModuleType("__main__")
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(module).update(__file__=path, __builtins__=builtins, __loader__=loader, __cached__=None)
        if not sys.flags.safe_path:
            sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))


def _report(error: BaseException) -> None:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>", runpy.__file__):
        trace = trace.tb_next
    # As Python would, for exit handlers: oarlock's tells the other ranks.
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(trace), trace
    # The launcher stops every rank once one has ended, and must not cut the one traceback short.
    previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _mark(f"raised-{_rank}")
    follows = type(error).__name__ in _FOLLOWS_ANOTHER or "gloo" in str(error)
    if _mark("failed", f"{_rank} {'follows' if follows else 'own'}", "x"):
        sys.stdout.flush()
        sys.excepthook(type(error), error, trace)
        sys.stderr.flush()
    signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


if __name__ == "__main__":
    _self, _pid = sys.modules["__main__"], os.getpid()
    _folder, _rank = os.environ["OARLOCK_RUN_FOLDER"], os.environ["RANK"]
    _kind, sys.argv = sys.argv[1], sys.argv[2:]
    try:
        _prepare()
        _execute(_kind, sys.argv[0])
    except SystemExit as _exit:
        if os.getpid() == _pid:
            _mark(f"exited-{_rank}", str(int(_exit.code or 0) if isinstance(_exit.code, int | None) else 1))
        raise
    except BaseException as _error:
        if os.getpid() != _pid:
            raise
        _report(_error)
        sys.exit(130 if isinstance(_error, KeyboardInterrupt) else 1)
