"""The fallback policy: a pure function from the evidence so far to a method and a reason.

Only ``method="auto"`` falls back. Any other method is used, or raises an error.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from autorep.errors import MemoryBudgetError, UnreachableRegionError
from autorep.options import Method, PilotConfig
from autorep.pilot.trials import TrialStatistics


class MethodSelection(NamedTuple):
    method: Method
    reason: str


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Everything that the selection depends on. The planner adds to it as the pilot proceeds."""

    requested: Method  # the user's `method` argument
    preferred: MethodSelection  # the result if no rule applies
    # From the model and the options.
    has_effects: bool = True
    has_discrete_variables: bool = False
    custom_steps: Mapping[str, str] = field(default_factory=dict)  # step methods, by variable
    uses_jax: bool = False
    # From the pilot.
    memory_error: MemoryBudgetError | None = None  # raised for the full latent field
    early_trial: TrialStatistics | None = None  # of the original model, with shallow trees
    trial_scores: Mapping[Method, float] = field(default_factory=dict)
    # From the pilot or the final run, with the method that the other rules select.
    error: Exception | None = None


def select_initial_method(requested: Method) -> MethodSelection:
    """Return `Evidence.preferred` for a new plan."""
    if requested == "auto":
        return MethodSelection("conditional", "the pilot stayed within its diagnostic limits")
    return MethodSelection(requested, "as requested")


def select_method(evidence: Evidence, config: PilotConfig) -> MethodSelection:
    """Apply every fallback rule. Raises if a method other than "auto" cannot be used."""
    selection = _apply_support_rules(evidence)
    if evidence.memory_error is not None and selection.method == "conditional":
        if evidence.requested != "auto":
            raise evidence.memory_error
        selection = MethodSelection("partial", str(evidence.memory_error))
    if evidence.error is not None:
        return _select_after_error(selection.method, evidence.error, evidence)
    return _apply_trial_rules(evidence, config) or selection


def _apply_support_rules(evidence: Evidence) -> MethodSelection:
    """Fall back from a method that the model or the sampler does not support."""
    method = evidence.preferred.method
    is_auto = evidence.requested == "auto"
    if evidence.custom_steps and (is_auto or method != "original"):
        name, step = next(iter(evidence.custom_steps.items()))
        return _fall_back_or_raise(
            evidence, "original", f"{name!r} needs its own step method, {step}"
        )
    if method == "conditional" and evidence.uses_jax:
        return _fall_back_or_raise(
            evidence, "partial", "the conditional transform does not run on JAX"
        )
    if method == "conditional" and is_auto and evidence.has_discrete_variables:
        return MethodSelection(
            "partial", "the Hessian of the conditional transform depends on discrete variables"
        )
    return evidence.preferred


def _fall_back_or_raise(evidence: Evidence, method: Method, reason: str) -> MethodSelection:
    if evidence.requested != "auto":
        raise ValueError(
            f"method={evidence.preferred.method!r} cannot be used: {reason}. Use method={method!r}."
        )
    return MethodSelection(method, reason)


def _select_after_error(
    failed_method: Method, error: Exception, evidence: Evidence
) -> MethodSelection:
    """Select a method that needs no pilot, so that no point of the failed transform is reused."""
    if evidence.requested != "auto":
        message = f"method={failed_method!r} cannot be used: {error}. Use method='auto'."
        raise type(error)(message) from error
    if not isinstance(error, UnreachableRegionError):
        return MethodSelection("original", str(error))
    can_noncenter = evidence.has_effects and failed_method != "noncentered"
    return MethodSelection(
        "noncentered" if can_noncenter else "original",
        f"method {failed_method!r} was rejected, since {error}",
    )


def _apply_trial_rules(evidence: Evidence, config: PilotConfig) -> MethodSelection | None:
    """Select by the trial runs; None if they do not decide."""
    prefix = "the conditional transform exceeded the pilot's diagnostic limits"
    trial = evidence.early_trial
    if (
        trial is not None
        and trial.ess_per_draw > config.early_trial_min_ess_per_draw
        and trial.divergence_rate == 0
        and trial.depth_hit_rate < config.max_depth_hit_rate
    ):
        return MethodSelection("original", f"{prefix}, and this method mixed well in a short trial")
    if not evidence.trial_scores:
        return None
    best = max(evidence.trial_scores, key=evidence.trial_scores.__getitem__)
    if best == "conditional":
        return MethodSelection(best, f"{prefix}, but no simpler method was better in a short trial")
    return MethodSelection(best, f"{prefix}, and this method was better in a short trial")
