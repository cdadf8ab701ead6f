import os
import subprocess

import pytest

from tests.cli.launchers import OARLOCK


@pytest.fixture
def start(tmp_path):
    """Start a launcher on `source`, saved as job.py, with a temporary folder and a home of its own."""
    processes = []
    (tmp_path / "tmp").mkdir()
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("OARLOCK_", "OMP_", "PYTHONHASH"))
    }

    def start(source, *words, launcher=(*OARLOCK, "run"), **environment):
        (tmp_path / "job.py").write_text(source)
        environment = {**inherited, "TMPDIR": str(tmp_path / "tmp"), "HOME": str(tmp_path), **environment}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([*launcher, *words], cwd=tmp_path, env=environment, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
