"""Turn what Paddle's parameter servers saved into a sparse table, with its optimizer's state and its counters."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oarlock.paddle.description import PaddleFileError, shown
from oarlock.paddle.files import server_saves
from oarlock.paddle.files.server_saves import Lines, Meta, Save
from oarlock.sparse import SGD, Adagrad, Adam, CtrAccessor, RowwiseAdagrad, Table, TableError
from oarlock.sparse.engine.spec import Spec, check_integer
from oarlock.sparse.optimizers import Optimizer
from oarlock.sparse.process.names import register
from oarlock.sparse.storage import import_export

# What a line begins with, after its id. Then come embed_w and its state, and if it is admitted, embedx_w and its state.
_COUNTERS = ("slot", "unseen_days", "delta_score", "show", "click")
_SAMPLED_BLOCKS = 16
_SGD_COLUMNS = {"Param", "LearningRate"}
_ADAM_COLUMNS = {*_SGD_COLUMNS, "Moment1", "Moment2", "Beta1Pow", "Beta2Pow"}


class _Rule(NamedTuple):
    """Paddle's name for it, and its floats of state for each weight and for each group of weights."""

    name: str
    each: int
    shared: int

    def numbers(self, dim: int) -> tuple[int, int]:
        """How many follow the id of a row without embedx, and of a row with it."""
        short = len(_COUNTERS) + 1 + self.each + self.shared
        return short, short + (dim - 1) * (1 + self.each) + self.shared


_RULES: dict[type, _Rule] = {
    SGD: _Rule("SparseNaiveSGDRule", 0, 0),
    RowwiseAdagrad: _Rule("SparseAdaGradSGDRule", 0, 1),
    Adagrad: _Rule("StdAdaGradSGDRule", 1, 0),
    Adam: _Rule("SparseAdamSGDRule", 2, 2),
}


def _what_fits(counts: set[int]) -> str:
    fits = []
    for kind, rule in _RULES.items():
        short, least = rule.numbers(1)
        dim = 1 + max(max(counts) - least, 0) // (1 + rule.each)
        if counts <= set(rule.numbers(dim)):
            fits.append(f"{kind.__name__} ({rule.name}) with {'any dim' if counts == {short} else f'dim={dim}'}")
    seen = shown(" or ".join(map(str, sorted(counts))))
    return f"{seen} numbers follow the id, which fits {' or '.join(fits) or 'no table that can be imported'}"


def _not_given(save: Save, missing: list[str]) -> PaddleFileError:
    if save.metas:
        found = f" Its columns are {shown(dict(save.metas[0].columns))}."
    elif counts := {lines.values.shape[1] for lines in itertools.islice(server_saves.read(save), _SAMPLED_BLOCKS)}:
        found = f" In its first lines {_what_fits(counts)}."
    else:
        found = ""
    return PaddleFileError(
        f"{save.path} does not name its optimizer's rule or its settings. Give {', '.join(missing)} as they were in"
        f" Paddle, as in load_table(path, 9, sparse.RowwiseAdagrad(0.05), sparse.CtrAccessor()).{found}"
    )


def _places(spec: Spec, *names: str) -> list[int]:
    """Where a stored row has these columns. A table of one column has none of embedx."""
    columns = spec.layout.columns
    return [place for name in names if name in columns for place in range(columns[name].start, columns[name].stop)]


def _rows_of_part(lines: Lines, spec: Spec) -> np.ndarray:
    (short, long), count = _RULES[type(spec.optimizer)].numbers(spec.dim), lines.values.shape[1]
    if count not in (short, long):
        raise lines.error(
            0,
            f"{_what_fits({count})}. {type(spec.optimizer).__name__} with dim={spec.dim} has {short} or {long}. dim is"
            " embedx_dim + 1, and embed and embedx must have the same rule",
        )
    embed, embedx = ([name for name in spec.layout.columns if name.startswith(part)] for part in ("embed_", "embedx_"))
    places = [*_places(spec, *_COUNTERS), 0, *_places(spec, *embed), *range(1, spec.dim), *_places(spec, *embedx)]
    rows = np.tile(spec.layout.blank, (len(lines.ids), 1))
    rows[:, places[:count]] = lines.values[:, : len(places)]
    rows[:, spec.layout.columns["admitted"]] = count == long
    return rows


def _rows_of_block(lines: Lines, spec: Spec, meta: Meta) -> np.ndarray:
    """Of Paddle 2.0 to 2.2, whose lines have a count, days unseen and whether they are admitted, or only values."""
    widths = dict(meta.columns)
    kind, known = (Adam, _ADAM_COLUMNS) if "Moment1" in widths else (SGD, _SGD_COLUMNS)
    wanted = {name: spec.dim if name in ("Param", "Moment1", "Moment2") else 1 for name in known}
    if widths | {"LearningRate": 1} != wanted or type(spec.optimizer) is not kind:
        raise PaddleFileError(
            f"{lines.file} has the columns {shown(widths)}, which are not those of {type(spec.optimizer).__name__} with"
            f" dim={spec.dim}. Such a save can be imported for SGD or, if it has moments, for Adam."
        )
    values, ends = lines.values, np.cumsum(list(widths.values()))
    if values.shape[1] - ends[-1] not in (0, 3):
        raise lines.error(0, f"{values.shape[1]} numbers follow the id, and its .meta says 3 and {ends[-1]}")
    column = dict(zip(widths, np.split(values[:, -ends[-1] :], ends[:-1], axis=1), strict=True))
    rows = np.tile(spec.layout.blank, (len(values), 1))
    rows[:, : spec.dim], rows[:, spec.layout.columns["admitted"]] = column["Param"], 1
    if kind is Adam:
        for ours, theirs in (("exp_avg", "Moment1"), ("exp_avg_sq", "Moment2")):
            rows[:, _places(spec, f"embed_{ours}", f"embedx_{ours}")] = column[theirs]
        # These servers advance a power before they use it, and later ones afterwards. A blank row holds the beta.
        for number in (1, 2):
            rows[:, _places(spec, f"embed_beta{number}_pow", f"embedx_beta{number}_pow")] *= column[f"Beta{number}Pow"]
    if values.shape[1] > ends[-1]:
        rows[values[:, 2] == 0] = spec.layout.blank
        rows[:, _places(spec, "show", "unseen_days")] = values[:, :2]
    return rows


def _check(lines: Lines, rows: np.ndarray, spec: Spec) -> None:
    """Other accessors write lines of the same length in another order, which only their values give away."""
    for place in np.flatnonzero(~np.isfinite(lines.values).all(1))[:1]:
        raise lines.error(place, f"id {lines.ids[place]} has a number that is not finite. Remove the line")
    for name, part in spec.layout.columns.items():
        values = rows[:, part]
        if name in ("slot", "unseen_days"):
            is_wrong = (values != np.floor(values)) | (values < -(name == "slot"))
        elif name in ("show", "click") or name.endswith(("_sum", "_sq")):
            is_wrong = values < 0
        elif name.endswith("_pow"):
            is_wrong = (values < 0) | (values >= 1)
        else:
            continue
        for place, column in np.argwhere(is_wrong)[:1]:
            raise lines.error(
                place,
                f"{name} would be {values[place, column]:g}. The rule or dim is another, or the table's accessor was"
                " not CtrCommonAccessor or SparseAccessor",
            )
    order = np.argsort(lines.ids, kind="stable")
    for place in order[1:][np.diff(lines.ids[order]) == 0][:1]:
        raise lines.error(place, f"id {lines.ids[place]} comes a second time")


def _blocks(saves: Sequence[Save], table: Table) -> Iterator[import_export.Block]:
    spec, count = table.spec, 0
    for save in saves:
        for lines in server_saves.read(save):
            rows = _rows_of_block(lines, spec, save.metas[0]) if save.metas else _rows_of_part(lines, spec)
            _check(lines, rows, spec)
            yield lines.ids.astype(np.int64), rows
            count += len(rows)
            # Only the table knows all earlier ids, and only in a delta may they come again.
            if save is saves[0] and sum(table.backend.call("loaded")) != count:
                raise PaddleFileError(
                    f"{lines.file}, lines {lines.numbers[0]} to {lines.numbers[-1]}: an id comes a second time. Parts"
                    " of two saves may be mixed. Give a base and its deltas as a list of folders."
                )
    if not count:
        raise PaddleFileError(f"{saves[0].path} holds no rows: its parts are all empty.")


def load_table(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    dim: int | None = None,
    optimizer: Optimizer | None = None,
    accessor: CtrAccessor | None = None,
    *,
    seed: int = 0,
    table_id: int | None = None,
    servers: Any = None,
    folder: str | os.PathLike[str] | None = None,
    memory: int | None = None,
) -> Table:
    """Import a table that Paddle's servers saved, with its optimizer's state and its counters. Every trainer calls it.

    The files hold only numbers, so `dim`, `optimizer` and `accessor` must be given. Rows stream through the first
    trainer in blocks of a few megabytes.

    Args:
        path: A table's folder, such as "saved/000", or the folder above it. A list is a base and then its deltas,
            oldest first: a later row replaces an earlier one.
        dim: Paddle's `embedx_dim + 1`.
        optimizer: That of Paddle's rule: `SGD` for naive, `RowwiseAdagrad` for adagrad, `Adagrad` for std_adagrad,
            or `Adam`.
        accessor: A `CtrAccessor` with the table's settings, also if Paddle's was a SparseAccessor.
        table_id: The name by which a program finds the table, and which one to take of several in `path`. The
            default is the number of its folder.
        seed, servers, folder, memory: As for `sparse.Table`.

    Raises:
        PaddleFileError: A setting is not given, or a file is missing, damaged or does not fit the settings.
        TableError: A setting is out of range, or is not one of Paddle's.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as saved:
        ...     _ = pathlib.Path(saved, "part-000-00000").write_text("42 0 0 1.5 6 1 0.5 0.25 2\\n")
        ...     table = ol.paddle.load_table(saved, 3, ol.sparse.SGD(0.05), ol.sparse.CtrAccessor())
        >>> table.pull([42]).tolist(), table.export()["show"].tolist()
        ([[0.5, 0.25, 2.0]], [[6.0]])
    """
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths:
        raise PaddleFileError("load_table got an empty list. Give the folder of a save, and then those of its deltas.")
    saves = [server_saves.find(Path(paths[0]).expanduser(), table_id)]
    # A delta's folder holds every table too.
    chosen = table_id if saves[0].table_id is None else saves[0].table_id
    saves += [server_saves.find(Path(delta).expanduser(), chosen) for delta in paths[1:]]
    if other := next((save for save in saves if save.table_id not in (chosen, None) and chosen is not None), None):
        raise PaddleFileError(f"{other.path} is of table {other.table_id}, and no delta of {saves[0].path}.")
    given = {"dim": dim, "optimizer": optimizer, "accessor": accessor}
    if dim is None or optimizer is None or accessor is None:
        raise _not_given(saves[0], [name for name, value in given.items() if value is None])
    spec = Spec.checked(dim, optimizer, accessor, seed, None)
    if type(optimizer) not in _RULES or not spec.paddle:
        raise TableError(
            f"Paddle's state is that of {', '.join(kind.__name__ for kind in _RULES)} under Paddle's own rules. Give"
            " one of those, and leave out paddle_rules=False."
        )
    name = chosen if table_id is None else check_integer("load_table: table_id", table_id, 0, 2**63 - 1)
    contents = import_export.Contents(spec, 0, None, ())
    table = Table(dim, optimizer, accessor, seed, None, servers, folder=folder, memory=memory)
    try:
        import_export.stage(table.backend, contents._replace(blocks=_blocks(saves, table)), str(saves[0].path))
        import_export.commit(table.backend, contents)
    except BaseException:
        table.close()
        raise
    table.table_id = name
    register(table)
    return table
