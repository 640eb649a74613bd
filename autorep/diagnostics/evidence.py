"""The facts about a trace and its model from which the cause of a failed check is inferred."""

import math
from dataclasses import dataclass

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors

from autorep.diagnostics.convergence import ConvergenceResult
from autorep.diagnostics.ranks import RankedVariable, compute_correlations, rank_variables
from autorep.diagnostics.sample_stats import get_divergence_mask, get_statistic
from autorep.effects import find_scale_parents
from autorep.plan import Plan

# A larger variable is not treated as a scale parameter, unless the model identifies it as one.
MAX_SCALE_SIZE = 10
# The rank correlation of a scale parameter with the dispersion of its effect, or with the energy.
MIN_SCALE_CORRELATION = 0.4

# See `RankedVariable.compute_spread_ratio`: about 1.1 for a location, and 2 or more in a funnel.
_MIN_SPREAD_RATIO = 1.5
# On these scales, an effect's scale can depend on its location, as a Beta's does on its mean.
_BOUNDED_TRANSFORMS = ("log", "logodds", "interval")

_TAIL_EXPONENTS = {pm.HalfFlat: 0, pm.HalfCauchy: 2}


@dataclass(frozen=True)
class HeavyTailedPrior:
    """A prior whose density decays as ``x ** -tail_exponent``."""

    family: str
    tail_exponent: int


@dataclass(frozen=True)
class ModelStructure:
    """The hierarchical variables of a model.

    ``effects_by_scale`` maps each variable to the effects whose scale it sets. ``children`` maps
    each to the other variables whose prior depends on it, as a scale or in another way.
    ``effect_names`` are those that autorep can reparameterize.
    """

    effects_by_scale: dict[str, list[str]]
    children: dict[str, list[str]]
    effect_names: frozenset[str]


@dataclass(frozen=True, eq=False)
class Evidence:
    """The input of the rules in `autorep.diagnostics.causes`.

    ``structure`` is None without a model, and ``plan`` unless `autorep.sample` created the trace.
    """

    convergence: ConvergenceResult
    variables: dict[str, RankedVariable]
    divergence_mask: np.ndarray
    energy: np.ndarray | None
    structure: ModelStructure | None
    heavy_tailed_priors: dict[str, HeavyTailedPrior]
    plan: Plan | None

    @property
    def chain_labels(self) -> list[str]:
        return [str(chain) for chain in self.convergence.chains.index]

    @property
    def total_draw_count(self) -> int:
        return self.divergence_mask.size

    def find_scaled_effects(self, scale: RankedVariable, index: int) -> list[str]:
        """Return the variables whose scale depends on element ``index`` of ``scale``.

        Without a model, return the variable whose dispersion is most correlated with the element.
        """

        def is_scaled(other: RankedVariable) -> bool:
            return other.compute_spread_ratio(scale.ranks[:, :, index]) > _MIN_SPREAD_RATIO

        if self.structure is not None:
            return self.structure.effects_by_scale.get(scale.name, []) + [
                name
                for name in self.structure.children.get(scale.name, [])
                if name in self.variables and is_scaled(self.variables[name])
            ]
        if scale.size > MAX_SCALE_SIZE:
            return []
        planned_names = {effect.variable for effect in self.plan.effects} if self.plan else set()
        scale_ranks = scale.ranks[:, :, [index]]
        candidates = []
        for other in self.variables.values():
            if other is not scale and (other.size > scale.size or scale.size == 1):
                correlation = compute_correlations(scale_ranks, other.dispersion_ranks)[0]
                # The location of a mixture's component passes the first test, but not the second.
                if abs(correlation) > MIN_SCALE_CORRELATION and is_scaled(other):
                    # The effect's mean and its non-centered offsets also correlate with the scale,
                    # so prefer a known effect, then a vector whose dispersion increases with it.
                    is_planned = other.name in planned_names
                    priority = (is_planned, other.size > 1, correlation > 0, abs(correlation))
                    candidates.append((priority, other.name))
        return [max(candidates)[1]] if candidates else []

    def count_groups(self, scale: RankedVariable, effects: list[str]) -> int:
        """Return the number of groups per element of ``scale``; 0 if the trace lacks them."""
        sizes = [self.variables[name].size for name in effects if name in self.variables]
        return math.ceil(sum(sizes) / scale.size)


def collect_evidence(
    idata: xr.DataTree, model: pm.Model | None, convergence: ConvergenceResult
) -> Evidence:
    worst_indices = dict(convergence.elements.groupby("variable")["index"].agg(list))
    return Evidence(
        convergence=convergence,
        variables=rank_variables(idata["posterior"].to_dataset(), worst_indices),
        divergence_mask=get_divergence_mask(idata),
        energy=get_statistic(idata, "energy"),
        structure=None if model is None else _read_structure(model),
        heavy_tailed_priors={} if model is None else _find_heavy_tailed_priors(model),
        plan=Plan.from_idata(idata) if "autorep" in idata.children else None,
    )


def _read_structure(model: pm.Model) -> ModelStructure:
    scale_parents = find_scale_parents(model)
    structure = ModelStructure({}, {}, frozenset(scale_parents))
    free_variables = set(model.free_RVs)
    uncertain_names = set()
    for variable in model.free_RVs:
        transform_name = getattr(model.rvs_to_transforms[variable], "name", None)
        if variable.name not in scale_parents or transform_name in _BOUNDED_TRANSFORMS:
            uncertain_names.add(variable.name)
            for parent in free_variables & set(ancestors(variable.owner.inputs, free_variables)):
                structure.children.setdefault(parent.name, []).append(variable.name)
    for effect, parents in scale_parents.items():
        for parent in parents if effect not in uncertain_names else ():
            structure.effects_by_scale.setdefault(parent, []).append(effect)
    return structure


def _find_heavy_tailed_priors(model: pm.Model) -> dict[str, HeavyTailedPrior]:
    return {
        variable.name: HeavyTailedPrior(family.__name__, tail_exponent)
        for variable in model.free_RVs
        for family, tail_exponent in _TAIL_EXPONENTS.items()
        if isinstance(variable.owner.op, family)
    }
