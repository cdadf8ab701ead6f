"""Check the names that were guessed for a file without a header, against the files beside it."""

import contextlib
import functools
import re
import warnings
from pathlib import Path

from oarlock._util.callsite import user_stacklevel
from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs import files
from oarlock.sparse.logs.schema import listed
from oarlock.sparse.logs.text import lines
from oarlock.sparse.logs.text.columns import CRITEO, Table


def _suffix(path: Path) -> str:
    """`log.1` and `log.2.gz` have the same."""
    return re.sub(r"\.(\d+|a[a-z])$", "", Path(path.name.lower().removesuffix(".gz")).suffix)


def check_guessed_names(path: Path, names: list[str]) -> None:
    """Of a log's parts, or its training and test files, only one may have kept the header."""
    is_confirmed = False
    for sibling in sorted(other for other in path.parent.glob("*") if _suffix(other) == _suffix(path)):
        if sibling.is_file():
            header = _header_in(sibling.absolute(), files.version(sibling))
            if len(header) == len(names):
                if [name.casefold() for name in header] != [name.casefold() for name in names]:
                    raise ClickLogError(
                        f"{path} has no header, so its values would get other ids than they have in {sibling.name}. "
                        f"Pass names={header}, or names={names} if the two are unrelated."
                    )
                is_confirmed = True
    if names != CRITEO and not is_confirmed:
        warnings.warn(
            f"{path} has no header, so its columns are called {listed(names)}. Ids depend on these names. "
            "Pass names= to give it the ids of a file that has a header, or to keep these.",
            stacklevel=user_stacklevel(),
        )


@functools.lru_cache(1 << 16)
def _header_in(path: Path, version: tuple[int, int]) -> list[str]:
    """Cached for each `version` of the file, or opening every part of a log would read each as many times."""
    with contextlib.suppress(ClickLogError):
        if len((sample := lines.sample(path)).spans) and (table := Table(str(path), sample)).has_header:
            return table.names
    return []
