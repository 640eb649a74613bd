import base64
import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import pymc as pm
import pytest
from markdown_it import MarkdownIt

from autorep.comparison.comparison import create_report
from autorep.experiments import run
from tests.comparison.models import EFFECT_NAME, GROUP_LABELS, build_schools_model
from tests.comparison.parsed_html import ParsedHtml

# The report's content security policy blocks scripts, so a parent page inspects its DOM.
PARENT_PAGE = """<iframe src="report.html" width="1100" onload="
    const page = this.contentDocument;
    this.outerHTML = '<pre id=output></pre>';
    output.textContent = JSON.stringify({
        image_widths: [...page.images].map(image => image.naturalWidth),
        cell_texts: [...page.querySelectorAll('td')].map(cell => cell.textContent),
        unescaped_tag_count: page.querySelectorAll('b, script').length,
        has_overflow: page.documentElement.scrollWidth > 1100,
        verdict: page.getElementById('verdict').innerText})"></iframe>"""


def dump_dom(page_path, profile_directory):
    """Load a local file in headless Chromium, and return its DOM."""
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--allow-file-access-from-files", f"--user-data-dir={profile_directory}"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    command = ["chromium", *flags, "--dump-dom", page_path.as_uri()]
    result = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=120)
    return result.stdout


def test_to_html_has_all_sections_embeds_images_and_closes_figures(report):
    figure_numbers = plt.get_fignums()
    page = ParsedHtml(report.to_html())
    section_ids = [section["id"] for section in page.find_elements("section")]
    assert section_ids == ["verdict", "runs", "plan", "funnels", "energy", "traces", "versions"]
    urls = [
        value
        for _, attributes in page.tags
        for name, value in attributes.items()
        if name in ("src", "href")
    ]
    assert len(urls) == 5
    images = [base64.b64decode(url.removeprefix("data:image/svg+xml;base64,")) for url in urls]
    image_texts = {text for svg in images for text in ElementTree.fromstring(svg).itertext()}
    assert f"{EFFECT_NAME}: 8 groups" in image_texts
    assert any(f"pymc {pm.__version__}" in text for text in page.texts)
    assert plt.get_fignums() == figure_numbers


def test_to_html_after_set_data_omits_funnel_plots(report):
    with build_schools_model() as model:
        pm.Data("x", [1.0, 2.0])
    runs = [run(model, "noncentered", 1, draws=50, tune=50, chains=2)]
    stale_report = create_report(model, runs, {})
    pm.set_data({"x": [1.0, 3.0]}, model=model)
    source = stale_report.to_html()
    assert "data have changed" in source
    assert 'id="funnels"' not in source
    assert "data have changed" not in report.to_html()


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_to_html_in_browser_loads_images_and_escapes_names(report, tmp_path):
    report.to_html(tmp_path / "report.html")
    (tmp_path / "parent.html").write_text(PARENT_PAGE)
    dom = dump_dom(tmp_path / "parent.html", tmp_path / "profile")
    rendered = json.loads("".join(ParsedHtml(dom).texts))
    assert len(rendered["image_widths"]) == 5
    assert min(rendered["image_widths"]) > 400
    assert {EFFECT_NAME, *GROUP_LABELS} <= set(rendered["cell_texts"])
    assert rendered["unescaped_tag_count"] == 0
    assert rendered["has_overflow"] is False
    assert rendered["verdict"].split() == report.verdict.replace("`", "").split()


def test_repr_html_embeds_page_in_iframe(report):
    (iframe,) = ParsedHtml(report._repr_html_()).find_elements("iframe")
    assert iframe["srcdoc"] == report.to_html()


def test_to_markdown_with_markup_in_names_escapes_it(report, tmp_path):
    report.to_markdown(tmp_path / "report.md")
    source = (tmp_path / "report.md").read_text(encoding="utf-8")
    rendered = MarkdownIt().enable("table").render(source)
    assert len(ParsedHtml(rendered).find_elements("table")) == 3
    assert not ParsedHtml(rendered).find_elements("b")
    assert f">{html.escape(EFFECT_NAME)}</td>" in rendered
    assert "\nraw = pm.Normal('&lt;b&gt;theta|$x$_raw', " in rendered
    assert "$x$" not in re.sub("`[^`]*`", "", source)
