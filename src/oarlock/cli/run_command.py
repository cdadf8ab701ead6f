"""The command line of `oarlock run`: torchrun's flags, a script, and the script's arguments."""

import os
from dataclasses import dataclass, field

from oarlock.errors import OarlockError

_SWITCHES = ("-m", "--module", "--standalone", "--no-python", "--run-path", "--virtual-local-rank")
_USAGE = "Usage: oarlock run -n 2 train.py ARGS..."


class UsageError(OarlockError):
    """The command line is wrong."""


@dataclass
class Command:
    flags: dict[str, str | None] = field(default_factory=dict)
    script: str = ""
    arguments: list[str] = field(default_factory=list)


def parse(words: list[str]) -> Command:
    command, rest = Command(), list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        name, attached, value = word.partition("=")
        if not word.startswith("--") and len(name) > 2:
            name, attached, value = word[:2], "=", word[2:]
        name = {"-n": "--nproc-per-node", "-m": "--module"}.get(name, name.replace("_", "-"))
        if name in _SWITCHES or name in ("-h", "--help"):
            command.flags[name] = None
        elif attached or rest:
            command.flags[name] = value if attached else rest.pop(0)
        else:
            raise UsageError(f"{word} needs a value. {_USAGE}")
    if rest:
        command.script, *command.arguments = rest
    return command


def check(command: Command) -> None:
    """Refuse what can be refused without waiting for torch to load."""
    count = command.flags.get("--nproc-per-node", "1") or ""
    if count not in ("auto", "cpu", "gpu", "xpu") and not (count.isdecimal() and int(count) > 0):
        raise UsageError(f"-n is {count!r}. Give the number of processes, 1 or more. {_USAGE}")
    if not command.script:
        raise UsageError(f"no script to run. {_USAGE}")
    if not {"--module", "--no-python"} & command.flags.keys() and not os.path.exists(command.script):
        raise UsageError(f"there is no file {command.script!r}. Give a script's path, or a module's name after -m.")
