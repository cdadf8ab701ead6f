"""Two tiny libraries that rules.yaml converts between. Each reports what it was asked, in the same terms."""

from pathlib import Path

from oarlock.convert.rules.loading import read_table

RULES = Path(__file__).parent / "rules.yaml"
TABLE = read_table(RULES)
_COMMON = """
def rank(): return 3
def wrapped(function): return function
class Info: kind = "info"
"""
FILES = {
    "old/__init__.py": "from . import net\nversion = 1\n",
    "old/net/__init__.py": _COMMON
    + """
def size(): return 4
def kept(): return "kept"
def gone(): return "gone"
def call(to, func, args=None, options=None, wait=True, mode="slow", limit=5, device=None):
    return to, func, args, bool(wait), mode, limit, device
""",
    "old/net/inner.py": "from old.net import *\n",
    "new/__init__.py": _COMMON + "def world(): return 4\n",
    "new/calls.py": """
def call(to, fn, limit=9, args=None, *, later=False, mode="safe"):
    return to, fn, args, not later, {"safe": "slow", "quick": "fast"}[mode], limit, None
""",
}


def write(folder, files=FILES):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder
