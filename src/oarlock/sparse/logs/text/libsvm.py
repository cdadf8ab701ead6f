"""libsvm's lines: a label, then `index:value` tokens. The indices are one slot's ids, and the values their weights."""

import re

import numpy as np

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs import kernels
from oarlock.sparse.logs.rows import Problems, Rows
from oarlock.sparse.logs.schema import Options, Schema, shown
from oarlock.sparse.logs.text.lines import Lines

_LABEL = r"\s*[-+]?\d+(?:\.\d*)?"
_IS_ROW = re.compile(rf"{_LABEL}((?:\s+(?:qid|\d+):[-+.\w]+)*)\s*(#.*)?", re.ASCII).fullmatch
_STARTS_ROW = re.compile(rf"{_LABEL}\s*$|\s*\S+\s+(qid|\d+):|\s*\d+:", re.ASCII).match
_SLOT = "features"


def without_comments(lines: Lines) -> Lines:
    starts = np.frombuffer(lines.text, np.uint8)[lines.spans[:, 0]]
    maybe = np.flatnonzero(np.isin(starts, list(b"# \t"))).tolist()
    return lines.part(np.delete(np.arange(len(starts)), [i for i in maybe if lines.line(i).lstrip().startswith("#")]))


def fits(sample: Lines) -> bool:
    """Tokens that only tabs part, such as times of day, are cells of columns."""
    sample = without_comments(sample)
    rows = list(filter(None, map(_IS_ROW, map(sample.line, range(len(sample.spans))))))
    return 2 * len(rows) >= len(sample.spans) and any(" " in row[1] for row in rows)


def first_line(sample: Lines) -> int:
    return next((int(sample.spans[i, 2]) for i in range(len(sample.spans)) if _STARTS_ROW(sample.line(i))), 1)


class LibSvm:
    def __init__(self, file: str, options: Options) -> None:
        if options.labels not in (None, [0], ["label"]) or options.slots not in (None, [_SLOT]):
            raise ClickLogError(f"{file} holds libsvm lines, with one label and one slot. Leave label= and slots= out.")
        dense = list(dict.fromkeys(map(str, options.dense or ())))
        if strays := [name for name in dense if not re.fullmatch(r"0|[1-9]\d{0,17}", name, re.ASCII)]:
            raise ClickLogError(f"{file} holds libsvm lines, so dense= takes their indices, not {shown(strays[0])}.")
        self.schema = Schema(["label"], dense, [_SLOT], {}, {}, is_flat=True, has_weights=True)
        self._dense = np.array(dense, np.int64)

    def parse(self, lines: Lines) -> tuple[Rows, Problems]:
        count, spans = len(lines.spans), np.ascontiguousarray(lines.spans)
        most = int((spans[:, 1] - spans[:, 0]).sum()) // 4 + 1  # a token and its space take four bytes
        labels, lengths, problems = (
            np.ones(count, np.float32),
            np.empty(count, np.int64),
            np.empty((count, 2), np.int64),
        )
        ids, weights, text = np.empty(most, np.int64), np.empty(most, np.float32), np.frombuffer(lines.text, np.uint8)
        found = kernels.parse_libsvm(text, spans, labels, ids, weights, lengths, problems)
        ids, weights, dense = ids[:found], weights[:found], np.zeros((count, len(self._dense)), np.float32)
        if len(self._dense):
            rows, is_dense, order = (
                np.repeat(np.arange(count), lengths),
                np.isin(ids, self._dense),
                self._dense.argsort(),
            )
            places = order[np.searchsorted(self._dense[order], ids[is_dense])]
            np.add.at(dense, (rows[is_dense], places), weights[is_dense])
            ids, weights, lengths = ids[~is_dense], weights[~is_dense], np.bincount(rows[~is_dense], minlength=count)
        bad = {
            i: _explain(lines.text[problems[i, 1] : spans[i, 1]], problems[i, 0])
            for i in np.flatnonzero(problems[:, 0]).tolist()
        }
        return Rows(labels[:, None], dense, ids, lengths[:, None], weights), bad


def _explain(rest: bytes, problem: int) -> str:
    token = shown(rest.split()[0].decode() if rest.split() else "")
    if problem == kernels.BAD_LABEL:
        return f"the label is {token}, not 0 or 1"
    return f"the token {token} is not index:value, with a 64-bit index and a finite value"
