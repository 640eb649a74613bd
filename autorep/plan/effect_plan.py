"""The part of a plan that describes one effect."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

import numpy as np

# The array fields of EffectPlan. The plan format stores them under the same names.
COLUMNS = ("count", "informativeness", "centering", "scale", "location", "pinned")

type Form = Literal["centered", "noncentered", "mixed"]


@dataclass(frozen=True)
class EffectDefinition:
    """How the model defines an effect. The plan format stores the fields under the same names."""

    family: str  # the key of the code template; empty if there is none
    form: Form
    raw_name: str  # of the free variable
    dims: tuple[str, ...]  # empty unless every axis has one
    is_transposed: bool  # whether the vectors of a multivariate prior are columns


@dataclass(frozen=True, eq=False)
class EffectPlan:
    """The centering of each group of one effect, and the statistics that determined it.

    Each array has one axis for each entry of ``labels``, and is NaN where a value is unknown.
    """

    variable: str
    labels: tuple[tuple[Hashable, ...], ...]
    count: np.ndarray  # number of observations that depend on the group
    informativeness: np.ndarray  # data precision divided by prior precision
    centering: np.ndarray  # 0 is non-centered and 1 is centered
    # Typical values, which keep the sampler's coordinates near unit scale.
    scale: np.ndarray
    location: np.ndarray
    pinned: np.ndarray  # the user's centering overrides
    definition: EffectDefinition | None = None  # None in a plan of autorep 0.1

    @property
    def groups(self) -> list[Hashable]:
        """The label of each group in row-major order; a tuple if there are several axes."""
        if len(self.labels) == 1:
            return list(self.labels[0])
        return list(product(*self.labels)) if self.labels else [0]

    def with_columns(self, columns: Mapping[str, Any]) -> EffectPlan:
        """Return a copy in which ``columns`` replace the arrays of the same names."""
        return replace(self, **columns)
