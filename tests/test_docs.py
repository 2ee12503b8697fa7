"""The Python examples of each page run, in order, as one script."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(p.read_text("utf-8"))
]


@pytest.mark.filterwarnings("ignore::jaxdiscrim.FitWarning")  # Some examples show one.
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "\n".join(BLOCK.findall(page.read_text("utf-8")))
    exec(compile(script, str(page), "exec"), {"__name__": "example"})


def test_snippet_markers_name_existing_files():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    paths = re.findall(r'^--8<-- "(.+)"$', text, re.MULTILINE)
    assert len(paths) == text.count("--8") > 0
    assert all((ROOT / path).is_file() for path in paths)
