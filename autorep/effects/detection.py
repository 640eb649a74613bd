"""Detection of a model's effects. Centered and non-centered code gives the same `Effect` form."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from autorep.effects.basis import Basis
from autorep.effects.families import Prior, match_prior
from autorep.effects.linear_paths import ClientIndex
from autorep.effects.noncentered import NoncenteredMatch, NoncenteredMatcher
from autorep.effects.scale_factors import ScaleFactor, apply_factor, compose_factors, is_diagonal
from autorep.graph.indexing import enumerate_indices
from autorep.graph.model_graph import FreeVariable, ModelGraph, read_model
from autorep.graph.traversal import Tensor, traverse_postorder


@dataclass(frozen=True, eq=False)
class Effect:
    """``effect = mean + u``, with the deviation ``u = factor(z)`` for a standardized ``z``.

    The model's free variable is ``prior.loc + v``, and ``u = manual_scale(v)``. ``manual_scale``
    is the factor that the model's own code applies. It is None for a centered effect.
    """

    variable: FreeVariable
    prior: Prior
    manual_scale: ScaleFactor | None
    mean: Tensor
    name: str
    # For each element of the model variable `name`, its flat index in `variable`.
    element_indices: np.ndarray
    # The term of `mean` that results from applying `manual_scale` to the mean of `variable`.
    scaled_raw_mean: Tensor | None = None

    @cached_property
    def factor(self) -> ScaleFactor:
        return compose_factors(self.manual_scale, self.prior.factor)

    @property
    def basis(self) -> Basis:
        assert self.prior.basis is not None
        return self.prior.basis

    @property
    def scale_parameters(self) -> list[Tensor]:
        """Every expression that the prior precision of ``u`` depends on."""
        return [*self.factor.parameters, self.prior.information]


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """The effects of a model, and the reason why each other hierarchical variable is skipped."""

    graph: ModelGraph
    effects: dict[FreeVariable, Effect]
    skip_reasons: dict[str, str]

    def find_ancestors(self, *expressions: Tensor) -> set[FreeVariable]:
        """Return the variables whose coordinates ``expressions`` depend on under any transform."""

        def find_parents(variable: FreeVariable) -> list[FreeVariable]:
            dependencies = [variable.constrain]
            if effect := self.effects.get(variable):
                dependencies += [effect.prior.loc, effect.mean, *effect.scale_parameters]
            return list(self.graph.find_parents(*dependencies))

        return set(traverse_postorder(self.graph.find_parents(*expressions), find_parents))

    def find_scale_ancestors(self) -> set[FreeVariable]:
        """Return the variables that the prior precision of any effect depends on."""
        effects = self.effects.values()
        return self.find_ancestors(
            *(parameter for effect in effects for parameter in effect.scale_parameters)
        )

    def exclude_effects(self, reasons: dict[FreeVariable, str]) -> Hierarchy:
        """Return a copy in which the keys of ``reasons`` are skipped."""
        effects = {
            variable: effect for variable, effect in self.effects.items() if variable not in reasons
        }
        skip_reasons = {self.effects[variable].name: reason for variable, reason in reasons.items()}
        return Hierarchy(self.graph, effects, self.skip_reasons | skip_reasons)


def find_effects(graph: ModelGraph) -> Hierarchy:
    """Detect the centered and the manually non-centered effects of ``graph``."""
    hierarchy = Hierarchy(graph, effects={}, skip_reasons={})
    # Centered effects are added first, so that a manual scale can be tested for cycles.
    candidates = _add_centered_effects(hierarchy)
    client_index = ClientIndex(graph)
    matches = {}
    for effect in candidates:
        if effect.prior.is_additive:
            matches[effect.variable] = _add_noncentered_effect(hierarchy, client_index, effect)
    scale_ancestors = hierarchy.find_scale_ancestors()
    for effect in candidates:
        variable = effect.variable
        is_on_log_scale = variable.transform == "log" or effect.prior.is_one_sided
        if is_on_log_scale and variable.size > 1 and variable not in scale_ancestors:
            matches[variable] = _add_multiplicative_effect(hierarchy, client_index, effect)
    effects = [
        hierarchy.effects[variable]
        for variable in graph.free_variables
        if variable in hierarchy.effects
    ]
    return replace(hierarchy, effects=_assign_names(effects, matches))


def find_scale_parents(model: pm.Model) -> dict[str, list[str]]:
    """Return, for each effect's name, the names of the free variables in its scale factor."""
    hierarchy = find_effects(read_model(model))
    return {
        effect.name: sorted(
            parent.name for parent in hierarchy.graph.find_parents(*effect.factor.parameters)
        )
        for effect in hierarchy.effects.values()
    }


def _add_centered_effects(hierarchy: Hierarchy) -> list[Effect]:
    """Add each variable whose prior has a free parent, as an effect or as a skip reason.

    Return the centered form of every variable with a supported prior, with or without parents.
    """
    graph = hierarchy.graph
    candidates = []
    for variable in graph.free_variables:
        prior = _get_skip_reason(variable, graph) or match_prior(variable, graph.evaluator)
        has_parents = bool(graph.find_parents(variable.distribution))
        if isinstance(prior, str):
            if has_parents:
                hierarchy.skip_reasons[variable.name] = prior
            continue
        effect = Effect(
            variable=variable,
            prior=prior,
            manual_scale=None,
            mean=prior.loc,
            name=variable.name,
            element_indices=enumerate_indices(variable.shape),
        )
        candidates.append(effect)
        if has_parents:
            hierarchy.effects[variable] = effect
    return candidates


def _get_skip_reason(variable: FreeVariable, graph: ModelGraph) -> str | None:
    stem = variable.name.removesuffix("_unobserved")
    if stem != variable.name and f"{stem}_observed" in graph.observed:
        return "it holds imputed data, not effects"
    if variable.is_discrete:
        return "it is discrete; marginalize it out to sample the whole model with NUTS"
    return "it is empty" if variable.size == 0 else None


def _add_noncentered_effect(
    hierarchy: Hierarchy, client_index: ClientIndex, effect: Effect
) -> NoncenteredMatch:
    """Add ``effect`` with the scale and offset that the model applies to its variable, if any.

    Return the match that may rename the effect.
    """
    graph = hierarchy.graph
    variable = effect.variable
    prior = effect.prior
    # The mean of a skewed family depends on its shape and scale even if its location is fixed.
    has_free_location = bool(
        graph.find_parents(prior.loc) - graph.find_parents(*prior.factor.parameters)
    )
    match = NoncenteredMatcher(client_index, variable).find_match(
        allow_scaling=not has_free_location, allow_mixing=is_diagonal(prior.factor)
    )
    scale = match.scale
    skip_reason = match.skip_reason if scale is None else _check_scale(scale, effect, hierarchy)
    if scale is None or skip_reason:
        if skip_reason and variable not in hierarchy.effects:
            hierarchy.skip_reasons[variable.name] = skip_reason
        return NoncenteredMatch()

    has_sum_constraint = effect.basis.summed_axis_count > 0
    mean = match.offset
    if mean is None or has_sum_constraint or variable in hierarchy.find_ancestors(mean):
        mean = pt.zeros((1,) * len(variable.shape))
    scaled_raw_mean = None
    if not (has_free_location or has_sum_constraint):
        scaled_raw_mean = _build_scaled_raw_mean(graph, effect, scale, match)
    if scaled_raw_mean is not None:
        mean = mean + scaled_raw_mean
    hierarchy.effects[variable] = replace(
        effect, manual_scale=scale, mean=mean, scaled_raw_mean=scaled_raw_mean
    )
    # A variable that is hierarchical by itself keeps its own name.
    return NoncenteredMatch() if graph.find_parents(variable.distribution) else match


def _check_scale(scale: ScaleFactor, effect: Effect, hierarchy: Hierarchy) -> str | None:
    """Return the reason why ``scale`` cannot be the manual scale of ``effect``, or None."""
    if effect.variable in hierarchy.find_ancestors(*scale.parameters):
        return "its scale depends on the variable itself"
    axis_count = effect.basis.summed_axis_count
    if axis_count and not all(scale.diagonal.type.broadcastable[-axis_count:]):
        return "its scale varies along the axis that sums to zero"
    return None


def _build_scaled_raw_mean(
    graph: ModelGraph, effect: Effect, scale: ScaleFactor, match: NoncenteredMatch
) -> Tensor | None:
    """Apply ``scale`` to the raw variable's mean.

    Return None if that mean is zero, or if the model appears to subtract the result.
    """
    loc = effect.prior.loc + match.raw_offset
    if not graph.find_parents(loc) and not graph.evaluator.evaluate(loc).any():
        return None
    parents = graph.find_parents(loc, *scale.parameters)
    if any(set() < graph.find_parents(term) <= parents for term in match.other_terms):
        return None
    return apply_factor(scale, loc if is_diagonal(scale) else loc * pt.ones(effect.variable.shape))


def _add_multiplicative_effect(
    hierarchy: Hierarchy, client_index: ClientIndex, effect: Effect
) -> NoncenteredMatch:
    """Add ``sigma * z`` for a positive ``z``. On the log scale, ``log(sigma)`` shifts its mean."""
    variable = effect.variable
    match = NoncenteredMatcher(client_index, variable).find_match(
        allow_scaling=True, allow_mixing=False
    )
    if match.scale is None or variable in hierarchy.find_ancestors(match.scale.diagonal):
        return NoncenteredMatch()
    hierarchy.effects[variable] = replace(effect, mean=effect.mean + pt.log(match.scale.diagonal))
    return match


def _assign_names(
    effects: Collection[Effect], matches: dict[FreeVariable, NoncenteredMatch]
) -> dict[FreeVariable, Effect]:
    """Name each non-centered effect after a Deterministic that contains no other effect."""
    match_counts = Counter(alias.name for match in matches.values() for alias in match.aliases)
    named_effects = {}
    for effect in effects:
        aliases = matches[effect.variable].aliases if effect.variable in matches else ()
        if alias := next((alias for alias in aliases if match_counts[alias.name] == 1), None):
            effect = replace(effect, name=alias.name, element_indices=alias.element_indices)
        named_effects[effect.variable] = effect
    return named_effects
