"""What can go wrong with a static program."""

from oarlock.errors import OarlockError, UnsupportedError


class ProgramError(OarlockError, ValueError):
    """A program or its file is malformed, or a call does not fit it."""


class TraceError(UnsupportedError):
    """The function does something that a static program cannot repeat."""


class RetraceWarning(UserWarning):
    """A static function keeps being traced anew, which is slower than running it eagerly."""
