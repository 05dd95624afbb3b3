"""Run the `python` blocks of each page of the manual, in order, in one namespace."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page):
    """Each block's code, moved down so that a traceback gives its line on the page."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, m.start(1)) + m[1] for m in BLOCK.finditer(text)]


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda p: p.name)
def test_a_pages_code_runs_and_its_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), namespace)


def test_the_readme_links_to_every_page_and_only_to_files_that_exist():
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    linked = {ROOT / path for path in re.findall(r"\]\(([\w./-]+)[)#]", text)}
    assert {path for path in linked if not path.exists()} == set()
    assert set(PAGES[1:]) - linked == set()
