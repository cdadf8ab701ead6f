"""Check where the output goes, and write files so that none is ever left half written."""

import os
import shutil
import stat
from pathlib import Path

from oarlock._util.files import replacing
from oarlock.convert.rules.loading import ConvertError


def write(path: Path, data: bytes, like: Path | None = None) -> None:
    """Replace `path` in one step, with the mode of `like`. Only an input that is overwritten is worth a sync."""
    with replacing(path, durable=like == path) as draft:
        draft.touch(0o600, exist_ok=False)  # the original may be private
        draft.write_bytes(data)
        if like == path and os.geteuid() == 0:
            os.chown(draft, path.stat().st_uid, path.stat().st_gid)
        draft.chmod(stat.S_IMODE(like.stat().st_mode) if like else 0o644)


def copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    shutil.copymode(source, target)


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
