"""The public `Plan` class."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr

from autorep.options import Measure, Method
from autorep.plan import formatting
from autorep.plan.advice import format_advice
from autorep.plan.effect_plan import EffectPlan
from autorep.plan.serialization import parse_plan_fields, serialize_plan, write_file_atomically


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The parameterization selected for a model, and the statistics that determined it.

    Get one from `make_plan`, `Plan.load` or `Plan.from_idata`. Pass it to `sample` or
    `reparameterize`.

    Attributes
    ----------
    method : {"conditional", "partial", "threshold", "centered", "noncentered", "original"}
        The method in use.
    reason : str
        Why ``method`` was selected.
    measure : {"curvature", "counts"}
        The statistic that determines the centering of each group.
    threshold : float
        With ``method="threshold"``, a group is centered if its measure exceeds this value.
    skipped : Mapping[str, str]
        For each hierarchical variable that was left as written, the reason.

    Examples
    --------
    >>> import pymc as pm
    >>> import autorep
    >>> with pm.Model() as model:
    ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
    ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
    >>> plan = autorep.make_plan(model, random_seed=1, quiet=True)
    >>> plan.method
    'conditional'
    >>> idata = autorep.sample(model=model, plan=plan, quiet=True)
    """

    # The plan format stores the fields under the same names.
    method: Method
    requested: Method  # the `method` argument, which may be "auto"
    reason: str
    measure: Measure
    threshold: float
    effects: tuple[EffectPlan, ...]
    skipped: Mapping[str, str]
    free_variables: tuple[str, ...]  # identifies the model that the plan applies to
    excluded: tuple[str, ...] = ()
    # NUTS defaults for the final run, derived from the pilot's sampler statistics.
    sampler: Mapping[str, float] = field(default_factory=dict)

    def summary(self) -> pd.DataFrame:
        """Return a table with one row for each group of each effect.

        Returns
        -------
        pandas.DataFrame
            The columns are ``variable``, ``group`` (the coord label), ``count`` (the number of
            observations), ``informativeness`` (data precision divided by prior precision) and
            ``centering`` (0 is non-centered and 1 is centered). An unknown value is NaN.

        Examples
        --------
        >>> import pymc as pm
        >>> import autorep
        >>> with pm.Model() as model:
        ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
        ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
        >>> plan = autorep.make_plan(model, random_seed=1, quiet=True)
        >>> plan.summary()["count"].tolist()
        [1.0, 1.0, 1.0, 1.0]
        """
        return formatting.build_summary_table(self)

    def citation(self) -> str:
        """Return a sentence for the methods section of a paper.

        Returns
        -------
        str
            The autorep version, the method, and any centering overrides or skipped variables.

        Examples
        --------
        >>> import pymc as pm
        >>> import autorep
        >>> with pm.Model() as model:
        ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
        ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
        >>> plan = autorep.make_plan(model, random_seed=1, quiet=True)
        >>> plan.citation().startswith("The model was sampled with NUTS through autorep")
        True
        """
        return formatting.format_citation(self)

    def advice(self) -> dict[str, str]:
        """Recommend a manual parameterization of each effect, for use without autorep.

        Returns
        -------
        dict[str, str]
            For each effect name, one line that says whether to write the effect centered,
            non-centered, or mixed by axis or by count. If that changes the model, a blank line and
            the PyMC code follow, for the families that have such code.

        Examples
        --------
        >>> import pymc as pm
        >>> import autorep
        >>> with pm.Model() as model:
        ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
        ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
        >>> plan = autorep.make_plan(model, random_seed=1, quiet=True)
        >>> print(plan.advice()["theta"])
        Write it non-centered: the data inform nearly all of its groups weakly.
        <BLANKLINE>
        # loc, scale: the location and scale of the effect's prior
        raw = pm.Normal('theta_raw', mu=0, sigma=1, shape=(4,))
        theta = pm.Deterministic('theta', loc + scale * raw)
        """
        return {effect.variable: format_advice(self, effect) for effect in self.effects}

    def save(self, path: str | os.PathLike) -> None:
        """Write the plan to a JSON file.

        Parameters
        ----------
        path : str or os.PathLike
            The output file. An existing file is replaced atomically.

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
        >>> plan = autorep.make_plan(model, random_seed=1, quiet=True)
        >>> plan.save("plan.json")
        """
        write_file_atomically(Path(path), serialize_plan(self))

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """Read a plan from a file that `save` wrote.

        Parameters
        ----------
        path : str or os.PathLike
            The JSON file.

        Returns
        -------
        Plan
            The stored plan.

        Raises
        ------
        OSError
            If ``path`` cannot be read.
        ValueError
            If the file is not a valid plan, or has a newer format version.

        Examples
        --------
        >>> import pymc as pm
        >>> import autorep
        >>> with pm.Model() as model:
        ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
        ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
        >>> autorep.make_plan(model, method="noncentered", quiet=True).save("plan.json")
        >>> autorep.Plan.load("plan.json").method
        'noncentered'
        """
        return cls._from_json(Path(path).read_bytes(), f"the plan file {os.fspath(path)!r}")

    @classmethod
    def from_idata(cls, idata: xr.DataTree) -> Self:
        """Read the plan that `sample` stored in its result.

        Parameters
        ----------
        idata : xarray.DataTree
            A result of `autorep.sample`.

        Returns
        -------
        Plan
            The plan with which ``idata`` was sampled.

        Raises
        ------
        ValueError
            If ``idata`` has no plan, or its plan is not valid.

        Examples
        --------
        >>> import pymc as pm
        >>> import autorep
        >>> with pm.Model() as model:
        ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
        ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
        >>> idata = autorep.sample(model=model, random_seed=1, quiet=True)
        >>> autorep.Plan.from_idata(idata).method
        'conditional'
        """
        if "autorep" not in getattr(idata, "children", ()) or "plan" not in idata["autorep"]:
            raise ValueError(
                "`idata` has no plan in idata['autorep']: it was not made by autorep.sample."
            )
        content = np.asarray(idata["autorep"]["plan"], np.uint8).tobytes()
        return cls._from_json(content, "the plan in `idata`")

    def to_dataset(self) -> xr.Dataset:
        """Return the plan in the form that `sample` stores in ``idata["autorep"]``.

        Returns
        -------
        xarray.Dataset
            The variable ``plan`` holds the JSON as bytes, which netCDF and Zarr store unchanged.

        Examples
        --------
        >>> import pymc as pm
        >>> import autorep
        >>> with pm.Model() as model:
        ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
        ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
        >>> plan = autorep.make_plan(model, random_seed=1, quiet=True)
        >>> plan.to_dataset()["plan"].dtype
        dtype('uint8')
        """
        content = np.frombuffer(serialize_plan(self).encode(), np.uint8)
        return xr.Dataset({"plan": ("plan_byte", content)})

    def format_headline(self) -> str:
        """Return the line that `sample` and `make_plan` log.

        Returns
        -------
        str
            The method, the first effects and the reason.

        Examples
        --------
        >>> import pymc as pm
        >>> import autorep
        >>> with pm.Model() as model:
        ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
        ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
        >>> autorep.make_plan(model, method="centered", quiet=True).format_headline()
        "Method 'centered' for theta (4 groups): as requested."
        """
        return formatting.format_headline(self)

    def __repr__(self) -> str:
        return formatting.format_text(self)

    def _repr_html_(self) -> str:
        return formatting.format_html(self)

    @classmethod
    def _from_json(cls, content: bytes, source_description: str) -> Self:
        try:
            return cls(**parse_plan_fields(content))
        except ValueError as error:
            raise ValueError(f"Cannot read {source_description}: {error}.") from None
