"""`oarlock convert` beside PaConvert, on the source of the installed transformers package.

PaConvert pins old formatters, so it runs from an environment of its own: the one that `make .venv-paconvert/installed`
makes, or the program in PACONVERT. It runs with formatting off, which is its fastest way. It is stopped at a time
limit, and its figure is then a lower bound; `--limit 0` lets it finish.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OARLOCK = [sys.executable, "-c", "from oarlock.cli import main; main()", "convert"]
PACONVERT = Path(os.environ.get("PACONVERT") or Path(__file__).resolve().parents[1] / ".venv-paconvert/bin/paconvert")


def timed(command, folder, limit=None, statuses=(0, 1)):
    """Seconds, and whether it finished."""
    start = time.perf_counter()
    try:
        done = subprocess.run(command, cwd=folder, timeout=limit, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    except subprocess.TimeoutExpired:
        return limit, False
    if done.returncode not in statuses:
        sys.exit(f"{command} failed:\n{done.stderr.decode()[-2000:]}")
    return time.perf_counter() - start, True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, default=120, help="PaConvert's seconds")
    limit = parser.parse_args().limit or None
    package = Path(importlib.util.find_spec("transformers").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(package, Path(folder, "transformers"), ignore=shutil.ignore_patterns("__pycache__"))
        files = list(source.rglob("*.py"))
        megabytes = sum(path.stat().st_size for path in files) / 1e6
        print(f"transformers {importlib.metadata.version('transformers')}: {len(files)} files, {megabytes:.0f} MB")

        Path(folder, "one.py").write_text("import torch.distributed as dist\ndist.barrier()\n")
        small = statistics.median(timed([*OARLOCK, "one.py", "--diff"], folder)[0] for _ in range(5))
        print(f"one small file, start-up included: {small:.2f} s")

        def ours(turn):
            return {
                to: timed([*OARLOCK, source, "--to", to, "-o", f"{to}{turn}"], folder)[0]
                for to in ("oarlock", "paddle")
            }

        before, theirs = ours(0), None
        if PACONVERT.exists():
            command = [PACONVERT, "-i", source, "-o", "theirs", "--no_format", "--log_level", "WARNING"]
            theirs, finished = timed(command, folder, limit, statuses=(0,))
            written = len(list(Path(folder, "theirs").rglob("*.py")))
            print(f"PaConvert: {'' if finished else 'stopped after '}{theirs:.1f} s, {written} files written")
        else:
            print("No PaConvert to compare with. Run `make .venv-paconvert/installed` first.")
        for to, after in ours(1).items():
            seconds = (before[to] + after) / 2
            ratio = f", {'' if finished else 'over '}{theirs / seconds:.1f}x as fast" if theirs else ""
            print(f"--to {to}: {seconds:.1f} s (before PaConvert {before[to]:.1f}, after {after:.1f}){ratio}")


if __name__ == "__main__":
    main()
