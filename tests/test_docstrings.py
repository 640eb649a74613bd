"""The numpydoc sections and the examples in the docstrings of the public API."""

import doctest
import inspect
import re
from annotationlib import Format

import matplotlib.pyplot as plt
import pytest

import autorep
from autorep import experiments
from autorep.comparison.report import Report
from autorep.diagnostics.causes import Cause
from autorep.diagnostics.diagnosis import Diagnosis
from autorep.options import PilotConfig

EXPORTS = [getattr(module, name) for module in (autorep, experiments) for name in module.__all__]
# Public functions accept or return the last four, which are not exported.
PUBLIC_CLASSES = [*filter(inspect.isclass, EXPORTS), Cause, Diagnosis, PilotConfig, Report]
# Other packages of autorep call this method, but the documentation does not list it.
INTERNAL_METHODS = {"PilotConfig.is_enabled"}
PUBLIC_METHODS = [
    method
    for cls in PUBLIC_CLASSES
    for name, method in inspect.getmembers(cls, inspect.isroutine)
    if not name.startswith("_") and method.__qualname__ not in INTERNAL_METHODS
]
PUBLIC_FUNCTIONS = [*filter(inspect.isfunction, EXPORTS), *PUBLIC_METHODS]


def get_qualified_name(value):
    return value.__qualname__


def parse_sections(value):
    """Return the body of each numpydoc section by its title, and the preamble as ``Summary``."""
    summary, *parts = re.split(r"^(\w.*)\n-{3,}\n", inspect.getdoc(value) or "", flags=re.MULTILINE)
    return {"Summary": summary} | dict(zip(parts[::2], parts[1::2], strict=True))


def parse_entry_names(section):
    """Return the name of each entry that has an indented description."""
    entries = re.findall(r"^([\w*]+(?:, \w+)*)(?: : .+)?\n {4}\S", section, re.MULTILINE)
    return {name.lstrip("*") for entry in entries for name in entry.split(", ")}


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS, ids=get_qualified_name)
def test_function_docstring_describes_parameters_and_return_value(function):
    sections = parse_sections(function)
    signature = inspect.signature(function, annotation_format=Format.STRING)
    assert sections["Summary"].strip()
    assert parse_entry_names(sections.get("Parameters", "")) == set(signature.parameters) - {"self"}
    assert bool(sections.get("Returns")) == (signature.return_annotation != "None")


@pytest.mark.parametrize("cls", PUBLIC_CLASSES, ids=get_qualified_name)
def test_class_docstring_describes_existing_attributes(cls):
    sections = parse_sections(cls)
    documented_names = parse_entry_names(sections.get("Parameters") or sections["Attributes"])
    assert sections["Summary"].strip()
    assert documented_names
    assert documented_names <= {*cls.__dataclass_fields__, *dir(cls)}


@pytest.mark.parametrize("value", [*PUBLIC_CLASSES, *PUBLIC_FUNCTIONS], ids=get_qualified_name)
def test_docstring_examples_run_alone_and_print_shown_output(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = parse_sections(value)["Examples"]
    namespace = {"__name__": "__main__"}
    test = doctest.DocTestParser().get_doctest(source, namespace, value.__qualname__, None, None)
    results = doctest.DocTestRunner(verbose=False).run(test)
    plt.close("all")
    assert results.attempted > 0
    assert results.failed == 0
