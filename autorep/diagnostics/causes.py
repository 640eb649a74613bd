"""One rule for each cause of a failed check. A rule returns None if it does not apply."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import ndtri

from autorep.diagnostics.convergence import ConvergenceResult
from autorep.diagnostics.evidence import MAX_SCALE_SIZE, MIN_SCALE_CORRELATION, Evidence
from autorep.diagnostics.ranks import RankedVariable, compute_correlations

type CauseKind = Literal[
    "funnel",
    "ridge",
    "modes",
    "unbounded",
    "boundary",
    "step_size",
    "stuck",
    "depth",
    "tails",
    "slow",
    "short",
]

_MODE_CANDIDATE_COUNT = 5
_MODE_QUANTILE_LEVELS = (0.05, 0.5, 0.95)
_MIN_WITHIN_MODE_ESS = 30  # of one chain

_MAX_UNBOUNDED_GROUP_COUNT = 8
# The 99% quantile divided by the 75% quantile: 2.2 for a half-normal, 3.3 for an exponential, 26
# for a half-Cauchy, and over 5 for the scale of four groups under a flat prior.
_MIN_HEAVY_TAIL_RATIO = 5.0
# A density that decays as x ** -k has infinite variance for k up to this value.
_INFINITE_VARIANCE_EXPONENT = 3

_MIN_DIVERGENCE_RANK_SHIFT = 0.1
_DIVERGENCE_FALSE_POSITIVE_RATE = 0.005  # one-sided

_MIN_ESS_PER_DRAW = 0.1
_MAX_SCALE_ESS_RATIO = 2  # the ESS of a funnel's scale, relative to the smallest ESS
_MIN_RIDGE_CORRELATION = 0.9
_MAX_RIDGE_CORRELATION = 1 - 1e-9
_SAME_VARIABLE_WEIGHT = 0.95

# NUTS needs about 10 on independent Normals.
_MAX_GRADIENTS_PER_ESS = 50

_MAX_LISTED_NAMES = 3
_AUTOREP_ADVICE = (
    "Try `autorep.sample()` instead of `pm.sample()`: it removes correlations between "
    "coefficients and effects, which are the usual cause of slow sampling."
)


@dataclass(frozen=True)
class Cause:
    """A likely cause of the failed checks in a `Diagnosis`.

    Attributes
    ----------
    kind : str
        ``"funnel"``, ``"ridge"``, ``"modes"``, ``"unbounded"``, ``"boundary"``, ``"step_size"`` or
        ``"stuck"``. If none of these applies, ``"depth"``, ``"tails"``, ``"slow"`` or ``"short"``.
    variable : str or None
        The name of the variable that is responsible, or None if no single variable is.
    evidence : str
        The observation from which the cause was inferred.
    advice : str
        The recommended change to the model or to the sampler's settings.

    Examples
    --------
    >>> import arviz as az
    >>> import numpy as np
    >>> import autorep
    >>> noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> idata = az.from_dict({"posterior": {"x": noise + [[-10], [10]]}})
    >>> (cause,) = autorep.diagnose(idata).causes
    >>> cause.kind, cause.variable
    ('modes', 'x')
    """

    kind: CauseKind
    variable: str | None
    evidence: str
    advice: str


class _DivergenceCluster(NamedTuple):
    """An element whose draws are unusually small or large at the divergences."""

    variable: RankedVariable
    element_index: int
    side: Literal["small", "large"]
    z_score: float

    def describe_location(self) -> str:
        label = self.variable.labels[self.element_index]
        return f"Divergences concentrate at {self.side} `{label}`"


class _FailedElement(NamedTuple):
    """An element that failed an R-hat or ESS check, with the minimum of its bulk and tail ESS."""

    variable_name: str
    label: str
    ess: float


def find_causes(evidence: Evidence) -> list[Cause]:
    """Return the causes of the failed checks, starting with those that need a change of model."""
    heavy_tail = _detect_heavy_tailed_draws(evidence)
    unbounded_scale = heavy_tail or _detect_heavy_tailed_prior(evidence)
    model_causes = [cause for cause in (_detect_multimodality(evidence), unbounded_scale) if cause]
    # The order matters: each cause also produces the evidence for those after it.
    cause = _explain_divergences(evidence, heavy_tail) or _detect_stuck_chains(evidence)
    if not (cause or model_causes):
        cause = _explain_low_bfmi(evidence) or _explain_low_ess(evidence)
        if cause is None:
            cause = _create_default_cause(evidence)
            if cause.kind in ("depth", "tails", "slow"):
                cause = replace(cause, advice=_recommend_transform(evidence, cause.advice))
    elif cause and cause.kind == "boundary":
        # A boundary does not explain slow mixing along a ridge.
        slow_cause = _explain_low_ess(evidence)
        if slow_cause and slow_cause.kind == "ridge" and not model_causes:
            return [cause, slow_cause]
    return [*model_causes, cause] if cause else model_causes


def describe_high_cost(convergence: ConvergenceResult) -> str | None:
    """Recommend autorep if another sampler's run needed many gradients per effective draw."""
    chains = convergence.chains
    if "leapfrog_steps" not in chains or convergence.elements.empty:
        return None
    ess = convergence.elements[["ess_bulk", "ess_tail"]].min(axis=None)
    cost = chains["leapfrog_steps"].sum() * convergence.draw_count / ess
    if not cost > _MAX_GRADIENTS_PER_ESS:
        return None
    return f"An effective draw cost {cost:,.0f} gradients. {_AUTOREP_ADVICE}"


def _detect_stuck_chains(evidence: Evidence) -> Cause | None:
    has_moved = np.zeros(len(evidence.chain_labels), bool)
    for variable in evidence.variables.values():
        has_moved |= np.ptp(variable.draws, axis=1).any(axis=1)
    if has_moved.all():
        return None
    stuck_chains = [evidence.chain_labels[index] for index in np.flatnonzero(~has_moved)]
    return Cause(
        "stuck",
        None,
        f"All draws are identical in chain{'s' * (len(stuck_chains) > 1)} "
        f"{', '.join(stuck_chains)}.",
        "Check that the log density and its gradient are finite at the initial point "
        "(`model.debug()`), and pass `initvals` closer to the posterior.",
    )


def _detect_multimodality(evidence: Evidence) -> Cause | None:
    """Detect two chains with disjoint ranges. Each must mix well, which excludes slow chains."""
    from arviz_stats.base import array_stats  # slow to import

    elements = evidence.convergence.elements
    candidates = elements[elements["has_high_rhat"]].nlargest(_MODE_CANDIDATE_COUNT, "rhat")
    for name, label in zip(candidates["variable"], candidates["label"], strict=True):
        variable = evidence.variables[name]
        draws = variable.draws[:, :, variable.labels.index(label)]
        lower, median, upper = np.quantile(draws, _MODE_QUANTILE_LEVELS, axis=1)
        lowest = median.argmin()
        highest = median.argmax()
        if upper[lowest] >= lower[highest] or (lower == upper)[[lowest, highest]].any():
            continue
        ess = min(array_stats.ess(draws[[chain]], method="bulk") for chain in (lowest, highest))
        if ess >= _MIN_WITHIN_MODE_ESS:
            return Cause(
                "modes",
                name,
                f"The chains are in different modes: `{label}` stays near {median[lowest]:.3g} in "
                f"chain {evidence.chain_labels[lowest]} and near {median[highest]:.3g} in "
                f"chain {evidence.chain_labels[highest]}.",
                "Neither a reparameterization nor more draws will fix this. If the modes are "
                "symmetric, as in label switching, add an ordering or a sign constraint. "
                "Otherwise exclude a mode with the prior, or use `pm.sample_smc`.",
            )
    return None


def _detect_heavy_tailed_draws(evidence: Evidence) -> Cause | None:
    """Detect a scale parameter of few groups whose draws have a heavy right tail."""
    for variable in evidence.variables.values():
        if variable.size > MAX_SCALE_SIZE or variable.draws.min() <= 0:
            continue
        median, quartile, tail = np.quantile(variable.draws, [0.5, 0.75, 0.99], axis=(0, 1))
        index = int((tail / quartile).argmax())
        if tail[index] < _MIN_HEAVY_TAIL_RATIO * quartile[index]:
            continue
        effects = evidence.find_scaled_effects(variable, index)
        if 0 < evidence.count_groups(variable, effects) <= _MAX_UNBOUNDED_GROUP_COUNT:
            observation = (
                f"its median is {median[index]:.3g}, but 1% of its draws exceed {tail[index]:.3g}"
            )
            return _create_unbounded_cause(evidence, variable, effects, observation)
    return None


def _detect_heavy_tailed_prior(evidence: Evidence) -> Cause | None:
    """Infer a heavy tail from the prior, because a poorly mixing sampler may never reach it."""
    for name, prior in evidence.heavy_tailed_priors.items():
        if (variable := evidence.variables.get(name)) is None:
            continue
        effects = evidence.find_scaled_effects(variable, 0)
        group_count = evidence.count_groups(variable, effects)
        posterior_tail_exponent = group_count - 1 + prior.tail_exponent
        if group_count and posterior_tail_exponent <= _INFINITE_VARIANCE_EXPONENT:
            observation = f"its prior is {prior.family}"
            return _create_unbounded_cause(evidence, variable, effects, observation)
    return None


def _explain_divergences(evidence: Evidence, heavy_tail: Cause | None) -> Cause | None:
    """Attribute the divergences to a scale parameter if possible, or else to another variable."""
    clusters = _find_divergence_clusters(evidence)
    for cluster in clusters:
        variable = cluster.variable
        if effects := evidence.find_scaled_effects(variable, cluster.element_index):
            if heavy_tail and heavy_tail.variable == variable.name and cluster.side == "large":
                return None
            return _create_funnel_cause(evidence, variable, effects, cluster.describe_location())
    if not clusters or heavy_tail:
        return None
    return Cause(
        "boundary",
        clusters[0].variable.name,
        f"{clusters[0].describe_location()}, which was not identified as a group-level scale.",
        "Check that region for a hard boundary, an overflow or high curvature in the log density. "
        "Declare a boundary as a bound of the prior; avoid high curvature with a tighter prior.",
    )


def _find_divergence_clusters(evidence: Evidence) -> list[_DivergenceCluster]:
    """Return at most one cluster for each variable, by decreasing significance."""
    mask = evidence.divergence_mask
    if not mask.any():
        return []
    # A stuck chain repeats one divergence, so count only the first of consecutive divergences.
    onsets = mask & ~np.pad(mask, ((0, 0), (1, 0)))[:, :-1]
    clusters = []
    for variable in evidence.variables.values():
        rank_shifts = variable.ranks[onsets].mean(axis=0) - 0.5
        index = int(np.abs(rank_shifts).argmax())
        shift = rank_shifts[index]
        z_score = abs(shift) * np.sqrt(12 * onsets.sum())  # a uniform rank has variance 1 / 12
        # Scale parameters are likely a priori, so their Bonferroni correction covers only their
        # own elements.
        is_scale = bool(evidence.find_scaled_effects(variable, index))
        test_count = len(rank_shifts) * (1 if is_scale else len(evidence.variables))
        critical_value = -ndtri(_DIVERGENCE_FALSE_POSITIVE_RATE / test_count)
        if abs(shift) > _MIN_DIVERGENCE_RANK_SHIFT and z_score > critical_value:
            clusters.append(
                _DivergenceCluster(variable, index, "small" if shift < 0 else "large", z_score)
            )
    return sorted(clusters, key=lambda cluster: -cluster.z_score)


def _explain_low_bfmi(evidence: Evidence) -> Cause | None:
    """Detect a funnel from a scale parameter that is correlated with a slowly mixing energy."""
    if evidence.energy is None or "e_bfmi" not in evidence.convergence.symptoms:
        return None
    correlations = {
        name: np.abs(compute_correlations(variable.ranks, evidence.energy))
        for name, variable in evidence.variables.items()
    }
    for name in sorted(correlations, key=lambda name: -correlations[name].max()):
        variable = evidence.variables[name]
        index = int(correlations[name].argmax())
        is_correlated = correlations[name][index] > MIN_SCALE_CORRELATION
        if is_correlated and (effects := evidence.find_scaled_effects(variable, index)):
            observation = f"The energy is correlated with `{variable.labels[index]}`"
            return _create_funnel_cause(evidence, variable, effects, observation)
    return None


def _explain_low_ess(evidence: Evidence) -> Cause | None:
    """Detect a funnel or a ridge at the elements with the smallest ESS."""
    if not _is_mixing_slowly(evidence):
        return None
    failed = _list_failed_elements(evidence)
    # An effect in a funnel mixes as slowly as its scale, and can have the smaller ESS by chance.
    for element in failed:
        variable = evidence.variables[element.variable_name]
        effects = evidence.find_scaled_effects(variable, variable.labels.index(element.label))
        if effects and element.ess <= _MAX_SCALE_ESS_RATIO * failed[0].ess:
            observation = f"The chains mix slowly in `{element.label}`"
            return _create_funnel_cause(evidence, variable, effects, observation)
    return _detect_ridge(evidence, failed[0])


def _detect_ridge(evidence: Evidence, element: _FailedElement) -> Cause | None:
    # Under the conditional transform, the trace's variables are not the sampler's coordinates.
    if evidence.plan is not None and evidence.plan.method == "conditional":
        return None
    variable = evidence.variables[element.variable_name]
    series = variable.ranks[:, :, variable.labels.index(element.label)]
    partner = None
    max_score = 0.0
    for other in evidence.variables.values():
        correlations = np.abs(compute_correlations(other.ranks, series))
        # Exclude the element itself and monotonic functions of it.
        correlations[correlations > _MAX_RIDGE_CORRELATION] = 0
        index = int(correlations.argmax())
        # The elements of one effect are correlated through another variable, so prefer that one.
        score = correlations[index] * (_SAME_VARIABLE_WEIGHT if other is variable else 1.0)
        if correlations[index] > _MIN_RIDGE_CORRELATION and score > max_score:
            partner = f"`{other.labels[index]}`"
            max_score = score
    # An intercept is correlated with the mean of its effects, more than with any one of them.
    for other in evidence.variables.values() if partner is None else ():
        if other is not variable and other.size > 1:
            correlation = abs(compute_correlations(other.mean_ranks, series)[0])
            if max(max_score, _MIN_RIDGE_CORRELATION) < correlation < _MAX_RIDGE_CORRELATION:
                partner = f"the mean of `{other.name}`"
                max_score = correlation
    if partner is None:
        return None
    return Cause(
        "ridge",
        variable.name,
        f"`{element.label}` mixes slowly and is highly correlated with {partner}: a ridge.",
        _recommend_transform(evidence, "Center the predictors, or drop a non-identified term."),
    )


def _is_mixing_slowly(evidence: Evidence) -> bool:
    failed = _list_failed_elements(evidence)
    return bool(failed) and failed[0].ess < _MIN_ESS_PER_DRAW * evidence.total_draw_count


def _list_failed_elements(evidence: Evidence) -> list[_FailedElement]:
    """Return the elements that failed an R-hat or ESS check, by increasing ESS."""
    elements = evidence.convergence.elements
    flags = elements[["has_high_rhat", "has_low_ess_bulk", "has_low_ess_tail"]]
    failed = elements[flags.any(axis=1)]
    failed = failed.assign(ess=failed[["ess_bulk", "ess_tail"]].min(axis=1)).sort_values("ess")
    rows = failed[["variable", "label", "ess"]].itertuples(index=False)
    return [_FailedElement(*row) for row in rows]


def _create_default_cause(evidence: Evidence) -> Cause:
    """Return generic advice for the most severe symptom, for use when no other rule applies."""
    if evidence.divergence_mask.any():
        return Cause(
            "step_size",
            None,
            "The divergences do not concentrate in the range of any variable.",
            "Increase `target_accept` to 0.95. If they persist, check for a hard boundary or a "
            "discontinuity in the log density or its gradient.",
        )
    if "tree_depth" in evidence.convergence.symptoms:
        return Cause(
            "depth",
            None,
            "The posterior is much narrower in some directions than in others.",
            "Standardize the predictors, or increase `max_treedepth`.",
        )
    if not (failed := _list_failed_elements(evidence)):
        return Cause(
            "tails",
            None,
            "The energy mixes slowly, and is not correlated with any group-level scale.",
            "The sampler may not explore the tails. Check for heavy-tailed priors that the data "
            "do not constrain.",
        )
    slowest = failed[0]
    if not _is_mixing_slowly(evidence):
        return Cause(
            "short",
            slowest.variable_name,
            "The chains mix well, but have too few draws.",
            "Increase `draws`.",
        )
    return Cause(
        "slow",
        slowest.variable_name,
        f"The chains mix most slowly in `{slowest.label}`.",
        "Increase `draws` and `tune`, and check that the data or the prior identify it.",
    )


def _create_unbounded_cause(
    evidence: Evidence, scale: RankedVariable, effects: list[str], observation: str
) -> Cause:
    if evidence.structure is None:  # without a model, `effects` is only a guess
        groups = "few groups"
    else:
        group_count = evidence.count_groups(scale, effects)
        groups = f"{group_count} group{'s' * (group_count > 1)} in {_format_names(effects)}"
    return Cause(
        "unbounded",
        scale.name,
        f"`{scale.name}` has a heavy-tailed posterior: {observation}. With {groups}, the data "
        "cannot constrain the tail of a flat or heavy-tailed prior.",
        f"No reparameterization will fix this. Give `{scale.name}` a light-tailed prior, such as "
        "a HalfNormal whose scale covers the plausible differences between groups.",
    )


def _create_funnel_cause(
    evidence: Evidence, scale: RankedVariable, effects: list[str], observation: str
) -> Cause:
    return Cause(
        "funnel",
        scale.name,
        f"{observation}, which sets the scale of {_format_names(effects)}: a funnel.",
        _format_funnel_advice(evidence, scale, effects),
    )


def _format_funnel_advice(evidence: Evidence, scale: RankedVariable, effects: list[str]) -> str:
    plan = evidence.plan
    manual_advice = (
        f"Increase `target_accept` to 0.95, or give `{scale.name}` a prior with less mass in "
        "that tail."
    )
    if plan is None:
        if evidence.structure is not None and evidence.structure.effect_names.isdisjoint(effects):
            return f"autorep would leave {_format_names(effects)} as written. {manual_advice}"
        return (
            "Use `autorep.sample()` instead of `pm.sample()`. To reparameterize manually, "
            "`autorep.make_plan(model).advice()` recommends a parameterization for each effect."
        )
    for name in effects:
        if name in plan.skipped:
            return f"`{name}` was left as written, since {plan.skipped[name]}. {manual_advice}"
    effect_plans = [effect for effect in plan.effects if effect.variable in effects]
    if not effect_plans:
        return f"autorep detected no effect in {_format_names(effects)}. {manual_advice}"
    if plan.method != "conditional":
        return _recommend_transform(evidence, manual_advice)
    for effect in effect_plans:
        if np.isfinite(effect.pinned).any():
            return (
                f"Remove the `centering` override of `{effect.variable}`, which excludes it from "
                "the conditional transform."
            )
    return f"The conditional transform removed only part of the funnel. {manual_advice}"


def _recommend_transform(evidence: Evidence, manual_advice: str) -> str:
    """Recommend the conditional transform before ``manual_advice``, unless it has been tried."""
    plan = evidence.plan
    if plan is None:
        recommendation = _AUTOREP_ADVICE
    elif plan.method == "conditional":
        return manual_advice
    elif plan.requested == "auto":
        return f'autorep used method="{plan.method}" ({plan.reason}). {manual_advice}'
    else:
        recommendation = f'This run used method="{plan.method}"; try method="conditional".'
    return f"{recommendation} Otherwise, {manual_advice[0].lower()}{manual_advice[1:]}"


def _format_names(names: list[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed
