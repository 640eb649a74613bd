"""autorep with one refinement disabled, or with another round schedule."""

from dataclasses import replace
from typing import Any

import pymc as pm

from autorep.experiments import run
from autorep.options import REFINEMENTS, Method, PilotConfig, Refinement, RoundSettings

# The keys of both tables are the method labels in the stored results.
REFINEMENT_BY_LABEL: dict[str, Refinement] = {
    "means in the field": "locations_in_field",
    "noise scaling": "noise_scaling",
    "profile maps": "marginal_transforms",
    "tail maps": "tail_transforms",
    "far groups": "outlier_distances",
    "LKJ coordinates": "lkj_coordinates",
    "ridge correction": "low_rank_correction",
    "exact integrator": "exact_normal_integrator",
    "climb of the scales": "hyperparameter_optimization",
}
SCHEDULE_BY_LABEL: dict[str, tuple[RoundSettings, ...]] = {
    "modes only": (),
    "10 + 10": (RoundSettings(tune=10, draws=10, max_depth=4),),
    "50 + 50": (RoundSettings(tune=50, draws=50, max_depth=6),),
    "200 + 200": (RoundSettings(tune=200, draws=200, max_depth=6),),
}


def run_ablation(
    model: pm.Model,
    method: Method,
    seed: int,
    *,
    without: str | None = None,
    pilot: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Return the metrics of `run`, and ``pilot_gradients``: the gradients before the final run.

    ``without`` is a key of `REFINEMENT_BY_LABEL`, and ``pilot`` a key of `SCHEDULE_BY_LABEL`.
    """
    config = PilotConfig()
    if without is not None:
        config = replace(config, enabled_refinements=REFINEMENTS - {REFINEMENT_BY_LABEL[without]})
    if pilot is not None:
        config = replace(config, round_schedule=SCHEDULE_BY_LABEL[pilot])
    result = run(model, method, seed, pilot_config=config, discard_tuned_samples=False, **options)
    if result.idata is None:
        return result.row
    groups = ("warmup_sample_stats", "sample_stats")
    final_run_gradients = sum(int(result.idata[group]["n_steps"].sum()) for group in groups)
    return result.row | {"pilot_gradients": result.row["gradients"] - final_run_gradients}
