"""`oarlock convert` beside PaConvert, on the source of the installed transformers package.

PaConvert pins old formatters, so it runs from an environment of its own: the one that `make .venv-paconvert/installed`
makes, or the program in PACONVERT. It runs with formatting off, which is its fastest way.
"""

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


def timed(command, folder, statuses=(0, 1)):
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if done.returncode not in statuses:
        sys.exit(f"{command} failed:\n{done.stderr.decode()[-2000:]}")
    return time.perf_counter() - start


def main():
    package = Path(importlib.util.find_spec("transformers").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(package, Path(folder, "transformers"), ignore=shutil.ignore_patterns("__pycache__"))
        files = list(source.rglob("*.py"))
        megabytes = sum(path.stat().st_size for path in files) / 1e6
        print(f"transformers {importlib.metadata.version('transformers')}: {len(files)} files, {megabytes:.0f} MB")

        Path(folder, "one.py").write_text("import torch.distributed as dist\ndist.barrier()\n")
        small = statistics.median(timed([*OARLOCK, "one.py", "--diff"], folder) for _ in range(5))
        print(f"one small file, start-up included: {small:.2f} s")

        def ours(turn):
            return {
                to: timed([*OARLOCK, source, "--to", to, "-o", f"{to}{turn}"], folder) for to in ("oarlock", "paddle")
            }

        before, theirs = ours(0), None
        if PACONVERT.exists():
            command = [PACONVERT, "-i", source, "-o", "theirs", "--no_format", "--log_level", "WARNING"]
            theirs = timed(command, folder, statuses=(0,))
            written = len(list(Path(folder, "theirs").rglob("*.py")))
            print(f"PaConvert: {theirs:.1f} s, {written} files written")
        else:
            print("No PaConvert to compare with. Run `make .venv-paconvert/installed` first.")
        for to, after in ours(1).items():
            seconds = (before[to] + after) / 2
            ratio = f", {theirs / seconds:.1f}x as fast" if theirs else ""
            print(f"--to {to}: {seconds:.1f} s (before PaConvert {before[to]:.1f}, after {after:.1f}){ratio}")


if __name__ == "__main__":
    main()
