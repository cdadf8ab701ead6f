"""The choices that `init` and the environment make for this process."""

import math
import os
import sys
from dataclasses import dataclass
from datetime import timedelta

from oarlock.errors import CommError

_LONGEST = 10 * 365 * 86400.0  # stands for "no limit", and still fits torch's clocks


def to_seconds(value: object, name: str) -> float:
    try:
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        seconds = math.nan
    if not seconds > 0:
        raise CommError(f"{name} is {value!r}. Give a positive number of seconds.")
    return min(seconds, _LONGEST)


def _choice(name: str, *allowed: str) -> str:
    value = os.environ.get(name, "").strip().lower() or allowed[0]
    if value not in allowed:
        raise CommError(f"{name} is {os.environ[name]!r}. Set it to one of {', '.join(allowed)}, or unset it.")
    return value


@dataclass
class Settings:
    timeout: float = 1800.0
    notice: float = 30.0
    checking: bool = False
    shared_memory: bool = True
    nccl: bool = True
    loaded: bool = False

    def load(self) -> None:
        """Read the environment, the first time."""
        if self.loaded:
            return
        self.timeout = to_seconds(os.environ.get("OARLOCK_TIMEOUT") or self.timeout, "OARLOCK_TIMEOUT")
        self.notice = to_seconds(os.environ.get("OARLOCK_NOTICE") or self.notice, "OARLOCK_NOTICE")
        self.checking = _choice("OARLOCK_CHECK", "0", "1", "false", "true") in ("1", "true")
        self.shared_memory = _choice("OARLOCK_TRANSPORT", "auto", "shm", "gloo") != "gloo"
        self.loaded = True

    @staticmethod
    def say(notice: str) -> None:
        # One write, so that the lines of different ranks do not mix.
        sys.stderr.write(f"oarlock: {notice}\n")
        sys.stderr.flush()


settings = Settings()
