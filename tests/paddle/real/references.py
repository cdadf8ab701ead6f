"""Read what `record.py` saved."""

import os
from pathlib import Path

import pytest
import torch

REFERENCES = Path(os.environ["PADDLE_REFERENCES"])


def cases(*kinds):
    folders = sorted(folder for kind in kinds for folder in REFERENCES.glob(f"*/{kind}_*"))
    assert folders, f"no references in {REFERENCES}"
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: f"{folder.parent.name}/{folder.name}")


def group(arrays, label):
    return {key.split(":", 1)[1]: arrays[key] for key in arrays if key.startswith(f"{label}:")}


def feeds(arrays, run):
    offsets = group(arrays, f"lod{run}")
    values = {name: torch.from_numpy(value) for name, value in group(arrays, f"in{run}").items()}
    return {
        name: (value, torch.from_numpy(offsets[name])) if name in offsets else value for name, value in values.items()
    }


def check(got, arrays, run):
    want, wrong = group(arrays, f"out{run}"), []
    assert len(got) == len(want)
    for index, value in enumerate(got):
        try:
            torch.testing.assert_close(value, torch.from_numpy(want[str(index)]), rtol=1e-4, atol=1e-5, equal_nan=True)
        except AssertionError as error:
            wrong.append(f"output {index}: {' '.join(str(error).split())}")
    assert not wrong, "\n".join(wrong)
