"""Progress bars and messages, in a terminal and in a simulated notebook."""

import logging
import re
import sys
import time
from types import SimpleNamespace

import pytest

import autorep
from autorep.cost import CostTracker
from autorep.experiments import study
from autorep.sampling.progress import _format_speed
from tests.models import build_schools_model

pytestmark = pytest.mark.filterwarnings("error:.*ipywidgets")


@pytest.fixture
def notebook_outputs(monkeypatch):
    """The MIME bundle of each output in a notebook that lacks ipywidgets."""
    outputs = []

    def display(bundle, **_):
        outputs.append(bundle)
        return SimpleNamespace(update=lambda new_bundle, **_: bundle.update(new_bundle))

    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setattr("rich._console", None)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    return outputs


def parse_speeds(text):
    return [float(each.replace(",", "")) for each in re.findall(r"([\d,.]+) draws/s", text)]


@pytest.mark.parametrize(("progressbar", "bar_count"), [(True, 3), ("combined", 1)])
@pytest.mark.parametrize("tune", [0, 50])
def test_sample_in_notebook_shows_speed_of_short_run(
    progressbar, bar_count, tune, notebook_outputs
):
    options = {"chains": 3, "tune": tune, "progressbar": progressbar, "random_seed": 1}
    idata = autorep.sample(100, model=build_schools_model(), method="centered", **options)
    (output,) = notebook_outputs
    speeds = parse_speeds(output["text/html"])
    assert len(speeds) == bar_count
    assert min(speeds) > 100 / idata["autorep"].attrs["seconds_sampling"]
    assert "…" not in output["text/html"]


def test_sample_in_terminal_shows_speed_of_short_run(capsys):
    autorep.sample(100, model=build_schools_model(), method="centered", tune=20, chains=2)
    speeds = parse_speeds(capsys.readouterr().out)
    assert len(speeds) == 2
    assert min(speeds) > 0


def test_compare_and_study_in_notebook_each_update_one_output(notebook_outputs):
    autorep.compare(build_schools_model(), methods=["centered", "noncentered"], draws=50)
    study({"number": lambda: 1}, row=lambda *_: {})
    compare_output, study_output = notebook_outputs
    assert re.search("Comparing.*2/2", compare_output["text/html"])
    assert re.search("Runs.*1/1", study_output["text/html"])


@pytest.mark.parametrize(
    ("draw_count", "seconds", "expected"),
    [
        (1000, 0.003, "330,000 draws/s"),
        (20, 0, ">20,000 draws/s"),
        (5, 2, "2.5 draws/s"),
        (2, 5, "2.5 s/draw"),
        (0, 0, ""),
    ],
)
def test_format_speed_returns_rate_or_its_bound(draw_count, seconds, expected):
    assert _format_speed(draw_count, seconds) == expected


@pytest.mark.parametrize(
    ("quiet", "stage", "expected"),
    [(False, "compile", ["Compiling: 3 s so far"]), (True, "compile", []), (False, "pilot", [])],
)
def test_time_stage_logs_long_total_compilation_unless_quiet(quiet, stage, expected, caplog):
    caplog.set_level(logging.INFO, "autorep")
    cost = CostTracker(quiet=quiet)
    cost.seconds_by_stage[stage] = 2.8
    with cost.time_stage(stage):
        time.sleep(0.5)
    assert caplog.messages == expected
