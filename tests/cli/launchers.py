import sys

OARLOCK = [sys.executable, "-c", "from oarlock.cli import main; main()"]


def finish(process):
    out, err = process.communicate(timeout=180)
    return process.returncode, out, err
