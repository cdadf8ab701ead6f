"""Translate a program's operators into the interpreter's steps, by the table."""

from oarlock.paddle.translation.translator import Translation

# Pickled models name the class by this package.
__all__ = ["Translation"]
