"""The options that select a plan."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal, get_args

from autorep.options.validation import validate_choice

type Method = Literal[
    "auto", "conditional", "partial", "threshold", "centered", "noncentered", "original"
]
type Measure = Literal["curvature", "counts"]
# A centering weight for the whole effect, or one for each group label.
type CenteringOverride = float | Mapping[Hashable, float]

METHODS: tuple[Method, ...] = get_args(Method.__value__)
# The default `threshold` of each measure.
THRESHOLDS: dict[Measure, float] = {"curvature": 1.0, "counts": 25.0}


@dataclass(frozen=True)
class PlanOptions:
    """The arguments of `autorep.sample` with these names."""

    method: Method = "auto"
    measure: Measure | None = None
    threshold: float | None = None
    include: Sequence[str] | str | None = None
    exclude: Sequence[str] | str | None = None
    centering: Mapping[str, CenteringOverride] | None = None

    def __post_init__(self) -> None:
        validate_choice("method", self.method, METHODS)
        if self.measure is not None:
            validate_choice("measure", self.measure, tuple(THRESHOLDS))
        if self.measure == "counts" and self.method not in ("threshold", "partial"):
            raise ValueError(
                "measure='counts' needs method='threshold' or method='partial', "
                f"not method={self.method!r}."
            )
        if self.threshold is not None:
            if not isinstance(self.threshold, Real) or not 0 <= self.threshold < math.inf:
                raise ValueError(
                    f"`threshold` must be a finite non-negative number, not {self.threshold!r}."
                )
            if self.method != "threshold":
                raise ValueError(
                    f"`threshold` has no effect with method={self.method!r}; "
                    "use method='threshold'."
                )
        if self.centering is not None and not isinstance(self.centering, Mapping):
            raise TypeError(
                "`centering` must be a mapping from effect names to a weight or to weights by "
                f"group, not {type(self.centering).__name__}."
            )
        if self.centering and self.method == "original":
            raise ValueError("`centering` has no effect with method='original'.")

    def validate_against_plan(self, method: Method, measure: Measure, threshold: float) -> None:
        """Raise ValueError for an option that conflicts with a plan that has these values."""
        allowed_values = {
            "method": ("auto", method),
            "measure": (None, measure),
            "threshold": (None, threshold),
        }
        for name, value in vars(self).items():
            if value not in allowed_values.get(name, (None,)):
                raise ValueError(
                    f"`{name}` cannot be given with a plan: {name}={value!r} conflicts with it. "
                    "Pass it to make_plan."
                )
