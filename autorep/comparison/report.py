"""`Report`: the result of `compare`, displayed in a terminal, a notebook, HTML or Markdown."""

import html
import textwrap
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pymc as pm
import xarray as xr

from autorep.comparison import figures, formatting
from autorep.comparison.rendering import render_template
from autorep.experiments.versions import get_versions
from autorep.plan import Plan
from autorep.sampling.trace import find_changed_data

_LINE_WIDTH = 100
_MAX_SETTING_LENGTH = 80
_TERMINAL_HEADINGS = {"ESS per 1,000 gradients": "ESS/1k grad", "ESS per second": "ESS/s"}


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The result of `autorep.compare`. It prints as text, and displays as HTML in a notebook.

    Attributes
    ----------
    table : pandas.DataFrame
        A row for each run, with the best method first. It has the columns of
        `autorep.experiments.run`, with ``note`` instead of ``error``, and adds ``rank`` and
        ``disagreement`` (in Monte Carlo standard errors). ``status`` is ``"ok"``, ``"biased"``,
        ``"diverged"``, ``"not converged"``, ``"failed"`` or ``"timeout"``. Unlike in a run's
        row, ``ess_per_second`` excludes compilation.
    traces : dict of (str, int) to xarray.DataTree
        The trace of each completed run, by ``(method, seed)``.
    model : pymc.Model
        The model that was sampled.
    settings : dict
        The keyword arguments that were passed to every run.
    best : str or None
        The method with rank 1, or None if no method passed every check.
    verdict : str
        A summary of the best method, the agreement of the runs, and the failures.

    Examples
    --------
    >>> import pymc as pm
    >>> import autorep
    >>> with pm.Model() as model:
    ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
    ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
    >>> report = autorep.compare(model, methods=["conditional"], progressbar=False)
    >>> report.table[["rank", "method", "status"]]
       rank       method status
    0     1  conditional     ok
    >>> idata = report.traces[report.best, 0]
    """

    table: pd.DataFrame
    traces: dict[tuple[str, int], xr.DataTree]
    model: pm.Model
    settings: dict[str, Any]

    @property
    def best(self) -> str | None:
        """The method with rank 1, or None if no method passed every check."""
        return self.table["method"].iloc[0] if self.table["rank"].notna().any() else None

    @property
    def verdict(self) -> str:
        """A summary of the best method, the agreement of the runs, and the failures."""
        return " ".join(formatting.format_verdict(self.table))

    def to_html(self, path: str | PathLike[str] | None = None) -> str | None:
        """Render the report as one self-contained HTML page, with plots.

        Parameters
        ----------
        path : str or path-like, optional
            The file to write, in UTF-8. An existing file is overwritten.

        Returns
        -------
        str or None
            The HTML if ``path`` is None, otherwise None.

        Raises
        ------
        OSError
            If ``path`` cannot be written.

        Examples
        --------
        >>> import pymc as pm
        >>> import autorep
        >>> with pm.Model() as model:
        ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
        ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
        >>> report = autorep.compare(model, methods=["conditional"], progressbar=False)
        >>> report.to_html("report.html")
        """
        return _write_or_return(self._html, path)

    def to_markdown(self, path: str | PathLike[str] | None = None) -> str | None:
        """Render the report as Markdown, without plots.

        Parameters
        ----------
        path : str or path-like, optional
            The file to write, in UTF-8. An existing file is overwritten.

        Returns
        -------
        str or None
            The Markdown if ``path`` is None, otherwise None.

        Raises
        ------
        OSError
            If ``path`` cannot be written.

        Examples
        --------
        >>> import pymc as pm
        >>> import autorep
        >>> with pm.Model() as model:
        ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
        ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
        >>> report = autorep.compare(model, methods=["conditional"], progressbar=False)
        >>> report.to_markdown("report.md")
        """
        return _write_or_return(render_template("page.md", self._build_context()), path)

    def __repr__(self) -> str:
        results = formatting.format_run_table(self.table, formatting.RESULT_COLUMNS)
        notes = [
            textwrap.fill(f"- {note}", _LINE_WIDTH, subsequent_indent="  ")
            for note in formatting.format_notes(self.table)
        ]
        sections = [
            textwrap.fill(self.verdict, _LINE_WIDTH),
            results.rename(columns=_TERMINAL_HEADINGS).to_string(index=False),
            "\n".join(notes),
        ]
        return "\n\n".join(filter(None, sections))

    def _repr_html_(self) -> str:
        # The iframe isolates the notebook from the page's CSS, and the labels from MathJax.
        return (
            f'<iframe sandbox title="autorep comparison" srcdoc="{html.escape(self._html)}" '
            'style="width: 100%; height: 45rem; border: 0; resize: vertical"></iframe>'
        )

    @cached_property
    def _html(self) -> str:
        context = self._build_context()
        images = self._render_run_images() if self.traces else {}
        if context["plan"] is not None and not context["summary"].empty:
            images["centering"] = figures.render_centering(context["summary"])
        return render_template("page.html", context | {"images": images})

    def _render_run_images(self) -> dict[str, figures.Image | list[figures.Image] | None]:
        """Render the efficiency of all runs, and the first completed run of each method."""
        runs = self._select_completed_runs().drop_duplicates("method").set_index("method")
        traces = {str(method): self.traces[method, seed] for method, seed in runs["seed"].items()}
        # The sampler's coordinates are recomputed from the model, so they need the same data.
        has_changed_data = any(find_changed_data(idata, self.model) for idata in traces.values())
        return {
            "efficiency": figures.render_efficiency(self.table),
            "funnels": None if has_changed_data else figures.render_funnels(traces, self.model),
            "energy": figures.render_energies(traces),
            "traces": figures.render_traces(traces, dict(runs["slowest"])),
        }

    def _build_context(self) -> dict[str, Any]:
        """Return the variables that both templates use."""
        plan = self._select_plan()
        context = {
            "verdict": formatting.format_verdict(self.table),
            "has_best_method": self.best is not None,
            "results": formatting.format_run_table(self.table, formatting.RESULT_COLUMNS),
            "costs": formatting.format_run_table(self.table, formatting.COST_COLUMNS),
            "notes": formatting.format_notes(self.table),
            "versions": ", ".join(f"{name} {version}" for name, version in get_versions().items()),
            "seeds": ", ".join(map(str, self.table["seed"].unique())),
            "settings": ", ".join(
                textwrap.shorten(f"{name}={value!r}", _MAX_SETTING_LENGTH)
                for name, value in self.settings.items()
            ),
            "plan": plan,
        }
        if plan is None:
            return context
        summary = plan.summary()
        return context | {
            "summary": summary,
            "advice": {name: text.partition("\n\n")[::2] for name, text in plan.advice().items()},
            "variables": formatting.format_variable_table(summary),
            "groups": formatting.format_group_table(summary),
        }

    def _select_completed_runs(self) -> pd.DataFrame:
        keys = zip(self.table["method"], self.table["seed"], strict=True)
        return self.table[[key in self.traces for key in keys]]

    def _select_plan(self) -> Plan | None:
        """Return the best run's plan, preferring plans that have informativeness values."""
        keys = self._select_completed_runs()[["method", "seed"]].itertuples(index=False, name=None)
        traces = [self.traces[key] for key in keys]
        plans = [Plan.from_idata(idata) for idata in traces if "autorep" in idata.children]
        preferred = (plan for plan in plans if plan.summary()["informativeness"].notna().any())
        return next(preferred, plans[0] if plans else None)


def _write_or_return(text: str, path: str | PathLike[str] | None) -> str | None:
    if path is None:
        return text
    Path(path).write_text(text, encoding="utf-8")
    return None
