"""Check where the output goes, and write files so that none is ever left half written."""

import shutil
from pathlib import Path

from oarlock._util.files import replacing
from oarlock.convert.rules.loading import ConvertError


def write(path: Path, data: bytes, like: Path | None = None) -> None:
    """Replace `path` in one step, with the mode of `like`. Only an input that is overwritten is worth a sync."""
    with replacing(path, durable=like == path, like=like) as draft:
        draft.write_bytes(data)


def copy(source: Path, target: Path) -> None:
    with replacing(target, durable=False, like=source) as draft:
        shutil.copyfile(source, draft)


def check_path(source: Path, output: Path) -> None:
    """Both paths are resolved, so a link cannot hide that they overlap."""
    if output == source or (output.is_file() and output.samefile(source)):
        raise ConvertError(f"the output {output} is the input; pass --in-place to overwrite it")
    if output.is_relative_to(source):
        raise ConvertError(f"the output {output} is inside the input; choose a folder outside {source}")
    if output.is_dir() and any(output.iterdir()):
        raise ConvertError(f"the output folder {output} is not empty; remove it, or choose a new one")
    if output.exists() and not output.is_dir():
        raise ConvertError(f"the output {output} exists already; remove it, or choose a new name")
