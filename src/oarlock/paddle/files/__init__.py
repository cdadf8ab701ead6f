"""Find and read Paddle's files. Each is untrusted: it is parsed, never run, and its sizes are checked before use."""

from pathlib import Path

from oarlock.paddle.description import Description, PaddleFileError
from oarlock.paddle.files import legacy, pir, server_saves
from oarlock.paddle.files.weights import BARE_PROGRAMS, BARE_WEIGHTS, SUFFIXES, saved_names

MAX_PROGRAM_BYTES = 256 << 20
_BESIDE_TABLES = "dnn_plugin"  # the folder in which fleet saves a model
_COMPANIONS = (".pdiparams.info", ".pdiparams")


def _beside(prefix: Path) -> list[Path]:
    """The programs with this prefix. JSON is also a format for settings, so it counts last unless it is PIR."""
    found = [path for suffix in SUFFIXES if (path := Path(f"{prefix}{suffix}")).is_file()]
    return sorted(found, key=lambda path: path.suffix == ".json" and not pir.has_magic(path))


def _in_folder(folder: Path) -> Path:
    # Archives made on a Mac add a "._" file beside every file.
    files = [path for path in sorted(folder.iterdir()) if path.is_file() and not path.name.startswith("._")]
    stems = {path.stem for path in files if path.suffix in (".pdmodel", ".pdiparams")}
    stems |= {path.stem for path in files if path.suffix == ".json" and pir.has_magic(path)}
    programs = [found[0] for stem in sorted(stems) if (found := _beside(folder / stem))]
    programs = [path for path in programs if path.stem != "startup"] or programs
    if len(programs) > 1:
        raise PaddleFileError(f"{folder} holds several programs: {', '.join(p.name for p in programs)}. Name one.")
    programs += filter(
        Path.is_file, [*(folder / name for name in BARE_PROGRAMS), folder / _BESIDE_TABLES / "__model__"]
    )
    if not programs:
        raise PaddleFileError(f"{folder} holds no Paddle program (a .pdmodel, .json or __model__ file).")
    return programs[0]


def find_program(path: Path) -> Path:
    """The program file that `path` stands for: a prefix, the program, its parameter file, or their folder."""
    prefix = next((Path(str(path).removesuffix(end)) for end in _COMPANIONS if path.name.endswith(end)), path)
    if path.is_file() and prefix == path and path.suffix in SUFFIXES:
        return path
    if found := _beside(prefix):
        return found[0]
    if path.is_dir():
        return _in_folder(path)
    if path.name in BARE_WEIGHTS and path.is_file():
        return _in_folder(path.parent)
    if path.suffix == ".pdparams":
        raise PaddleFileError(f"{path} is a pickle of weights, with no program. Export the model with paddle.jit.save.")
    if path.is_file() and prefix == path:
        return path
    wanted = path if path.suffix in SUFFIXES or path.name == "__model__" else f"{prefix}.pdmodel or {prefix}.json"
    raise PaddleFileError(
        f"There is no file {wanted}. Give a Paddle model's prefix, either of its files, or its folder."
    )


def read_program(path: Path) -> Description:
    try:
        size = path.stat().st_size
        if not size:
            raise PaddleFileError("the file is empty")
        if size > MAX_PROGRAM_BYTES:
            raise PaddleFileError(f"it has {size} bytes, and a program may have {MAX_PROGRAM_BYTES}")
        data = path.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise PaddleFileError("it is a Git LFS pointer. Run `git lfs pull`")
        description = (pir if path.suffix == ".json" or data.startswith(b"{") else legacy).read(path, data)
        description.saved = saved_names(path, description.stored)
        if (folder := path.absolute().parent).name == _BESIDE_TABLES:
            description.tables_beside = server_saves.count_tables(folder.parent)
        return description
    except PaddleFileError as error:
        raise PaddleFileError(f"{path}: {error}.") from None
    except OSError as error:
        raise PaddleFileError(f"{path}: {error.strerror}.") from None
