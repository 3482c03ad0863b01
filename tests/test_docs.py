import re
import subprocess
import sys
from pathlib import Path

import pytest

import regime_jax as rj

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_a_pages_examples_run_in_an_empty_folder(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(examples(page)), encoding="utf-8")
    outcome = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True)
    assert outcome.returncode == 0, outcome.stderr.decode()


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in rj.__all__ if not re.search(rf"`{name}\b", text)] == []
