"""Run the converter in this process, on files or on a piece of text."""

import textwrap
from functools import cache
from pathlib import PurePath

from typer.testing import CliRunner

from oarlock.cli import app
from oarlock.convert.rewriting.engine import Context
from oarlock.convert.rewriting.files import convert_file
from oarlock.convert.rules.loading import load_table

table = cache(load_table)


def command(*words):
    return CliRunner().invoke(app, ["convert", *map(str, words)], catch_exceptions=False)


def convert_bytes(data, rules, name="a.py"):
    """The new bytes and the findings, having checked that a second run changes nothing."""
    result = convert_file(PurePath(name), data, rules, Context())
    new = data if result.data is None else result.data
    assert convert_file(PurePath(name), new, rules, Context()).data is None
    return new, result.findings


def convert_text(text, rules):
    new, findings = convert_bytes(textwrap.dedent(text).encode(), rules)
    assert not [found for found in findings if found.kind == "failed"]
    return new.decode(), [found for found in findings if found.kind == "marked"]
