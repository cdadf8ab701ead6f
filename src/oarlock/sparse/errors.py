"""The errors of sparse tables and click logs."""

from oarlock.errors import OarlockError


class TableError(OarlockError, ValueError):
    """Ids, gradients or settings do not fit a table. The table is unchanged."""


class TableTypeError(TableError, TypeError):
    """Ids or gradients have the wrong type."""


class TableFileError(OarlockError, ValueError):
    """A saved table is missing, damaged or of another version, or could not be written."""


class ServerError(OarlockError):
    """A server or another trainer has died, has left, or does not answer."""


class ClickLogError(OarlockError, ValueError):
    """A click log is malformed, or its layout cannot be inferred."""

    only_label: str | None = None
    """If no column has a label's name: the first column, provided that it alone holds only 0 and 1."""
