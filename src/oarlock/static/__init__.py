"""Static programs: one rank's work as a graph with explicit collectives, to read, check, optimise and ship."""

from oarlock.static.errors import ProgramError, RetraceWarning, TraceError
from oarlock.static.function import to_static, trace
from oarlock.static.program import Op, Program

__all__ = ["Op", "Program", "ProgramError", "RetraceWarning", "TraceError", "to_static", "trace"]
