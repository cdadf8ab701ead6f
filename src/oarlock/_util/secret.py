"""The secret by which the processes of a job know each other, and signed values for a store that anyone can write."""

import contextlib
import functools
import hashlib
import hmac
import json
import os
import secrets
import tempfile
from pathlib import Path
from typing import Any

from oarlock.errors import CommError

VARIABLE = "OARLOCK_SECRET"
FILE = "~/.oarlock/secret"
SHARE_IT = f"Copy the first host's {FILE} to the others, or set the same {VARIABLE} on all."
LAUNCHERS_ENTRY = "oarlock/challenge"
"""The key of a signed value that `oarlock run` puts in its store, by which a newcomer sees that it is a stranger."""


def of_job() -> str:
    """Empty if the job has none."""
    return os.environ.get(VARIABLE, "")


def of_user() -> str:
    """The secret in the user's home, which is made on first use."""
    try:
        path = Path(FILE).expanduser()
        if not path.exists():
            _create(path)
        mode, text = path.stat().st_mode, os.fsdecode(path.read_bytes()).strip()
    except (OSError, RuntimeError) as error:
        raise CommError(f"cannot keep a secret in {FILE} ({error}). Set the same {VARIABLE} on every host.") from None
    if mode & 0o077:
        raise CommError(f"other users have access to the secret in {path}. Run `chmod 600 {path}`.")
    if not text or "\0" in text:
        raise CommError(f"{path} holds no secret. Remove it, and a new one is made.")
    return text


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        # Hosts that share a home start together, and unlike a rename, a link keeps the file of the first.
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


@functools.cache
def _stretch(secret: str) -> bytes:
    # Signatures are public, so each guess at the secret is made to cost something.
    return hashlib.scrypt(os.fsencode(secret), salt=b"oarlock.rpc", n=1 << 14, r=8, p=1) if secret else b""


class Key:
    """Made from the job's secret. With none, anyone can make it."""

    def __init__(self) -> None:
        self.raw = _stretch(of_job())

    def proof(self, purpose: str, text: str) -> bytes:
        return hmac.digest(self.raw, f"{purpose}\0{text}".encode(), "sha256")

    def sign(self, purpose: str, value: Any) -> str:
        """One line that holds `value` as JSON."""
        text = json.dumps(value)
        return f"{self.proof(purpose, text).hex()} {text}"

    def verify(self, purpose: str, line: bytes) -> Any:
        """The value that `sign` was given, or None if it had another key or purpose."""
        signature, _, text = line.decode(errors="replace").partition(" ")
        signed = hmac.compare_digest(signature.encode(), self.proof(purpose, text).hex().encode())
        return json.loads(text) if signed else None
