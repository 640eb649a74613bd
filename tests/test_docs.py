"""The code, links and API reference in the documentation, and the example scripts."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import autorep

PROJECT_ROOT = Path(__file__).parents[1]
PAGES = [PROJECT_ROOT / "README.md", *sorted((PROJECT_ROOT / "docs").glob("*.md"))]
EXAMPLE_SCRIPTS = sorted((PROJECT_ROOT / "examples").glob("*.py"))


def read_page(page):
    return page.read_text(encoding="utf-8")


def extract_code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", list(filter(extract_code_blocks, PAGES)), ids=lambda page: page.name
)
def test_page_code_runs_and_its_results_pass_checks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code_block in extract_code_blocks(page):
        exec(compile(code_block, page.name, "exec"), namespace)
    plt.close("all")
    for value in namespace.values():
        if "status" in getattr(value, "columns", ()):
            assert set(value["status"]) == {"ok"}
        elif "autorep" in getattr(value, "children", ()):
            assert autorep.diagnose(value).healthy


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(target).lower(), re.MULTILINE)
            assert anchor in [heading.replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_cites_only_existing_test_paths(page):
    paths = re.findall(r"\btests/[\w/]*(?:\.\w+)?", read_page(page))
    assert [path for path in paths if not (PROJECT_ROOT / path).exists()] == []


def test_api_reference_lists_every_export_and_sample_parameter():
    documented_names = set(re.findall(r"\w+", read_page(PROJECT_ROOT / "docs" / "api.md")))
    public_names = {*autorep.__all__, *inspect.signature(autorep.sample).parameters}
    assert public_names - documented_names == {"kwargs"}


@pytest.mark.long
@pytest.mark.parametrize("script", EXAMPLE_SCRIPTS, ids=lambda script: script.name)
def test_example_script_succeeds_and_prints_output(script, tmp_path):
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout
