"""The Python blocks of a page run as one script on two ranks, and print what the page says that they do."""

import contextlib
import io
import re
from pathlib import Path
from unittest import mock

import pytest

import oarlock as ol

ROOT = Path(__file__).parents[1]
GUIDES = "tutorial coming-from models zero data hugging-face lightning checkpoints gpus tensors planning"
GUIDES += " pipelines long-sequences experts click-logs saving-tables serving"
PAGES = ["README.md", *(f"docs/{name}.md" for name in GUIDES.split())]
# A Python block, and its output: the next block, if that is text and no heading comes between.
BLOCK = re.compile(
    r"^```python\n(?P<code>(?:.*\n)*?)```\n(?:(?:(?!#|```).*\n)*```text\n(?P<output>(?:.*\n)*?)```)?", re.M
)
# transformers takes "owner/name" for a model on the hub.
DOWNLOAD = re.compile(r'^[^#\n]*from_pretrained\("[\w-]+/', re.M)


def run(page, folder, download=False):
    """Run the blocks, and return how many ran."""
    text, names = page.read_text(), {"__name__": "__main__"}
    blocks = [block for block in BLOCK.finditer(text) if download or not DOWNLOAD.search(block["code"])]
    for block in blocks:
        # Padded, so that a traceback names the page's own line.
        line = text.count("\n", 0, block.start("code"))
        code, printed = compile("\n" * line + block["code"], str(page), "exec"), io.StringIO()
        with contextlib.chdir(folder), contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            exec(code, names)
        if block["output"] and ol.rank() == 0:
            # Other lines, such as progress and warnings, may come between those that the page shows.
            lines = iter(printed.getvalue().splitlines())
            for shown in block["output"].splitlines():
                pattern = re.escape(shown).replace(re.escape("..."), ".*")
                found = any(re.fullmatch(pattern, each) for each in lines)
                assert found, f"{page}:{line} shows {shown!r}, and printed:\n{printed.getvalue()}"
    return len(blocks)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page, tmp_path):
    assert run(ROOT / page, tmp_path)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("page", [page for page in PAGES if DOWNLOAD.search((ROOT / page).read_text())])
def test_a_page_runs_with_its_downloads(page, tmp_path):
    with mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):  # TRL would report to the hub
        assert run(ROOT / page, tmp_path, download=True) == (ROOT / page).read_text().count("```python")


@pytest.mark.parametrize("shown", ["1\n3", "2\n1", "1\n1", "12", "...3"])
def test_a_wrong_output_is_found(shown, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nprint(1)\nprint(2)\n```\n\nIt prints:\n\n```text\n{shown}\n```\n")
    with pytest.raises(AssertionError, match="and printed"):
        run(page, tmp_path)


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}
