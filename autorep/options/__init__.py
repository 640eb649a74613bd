"""The options of a call, and their validation before any long computation.

PyMC is imported only inside functions, so that loading a plan does not import it.
"""

from autorep.options.pilot_config import REFINEMENTS, PilotConfig, Refinement, RoundSettings
from autorep.options.plan_options import (
    METHODS,
    THRESHOLDS,
    CenteringOverride,
    Measure,
    Method,
    PlanOptions,
)
from autorep.options.run_options import (
    Initvals,
    NutsSampler,
    RunOptions,
    merge_nuts_options,
    parse_idata_kwargs,
    select_pymc_kwargs,
)
from autorep.options.validation import (
    RandomSeed,
    create_generator,
    resolve_model,
    validate_choice,
    validate_integer,
    validate_type,
)

__all__ = [
    "METHODS",
    "REFINEMENTS",
    "THRESHOLDS",
    "CenteringOverride",
    "Initvals",
    "Measure",
    "Method",
    "NutsSampler",
    "PilotConfig",
    "PlanOptions",
    "RandomSeed",
    "Refinement",
    "RoundSettings",
    "RunOptions",
    "create_generator",
    "merge_nuts_options",
    "parse_idata_kwargs",
    "resolve_model",
    "select_pymc_kwargs",
    "validate_choice",
    "validate_integer",
    "validate_type",
]
