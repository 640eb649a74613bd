"""A plan with the inputs that the sampling backends need. It holds every branch on the method."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm

from autorep.compilation.density import CompiledDensity
from autorep.compilation.export import (
    ExportedModel,
    export_conditional_density,
    export_parameterization,
)
from autorep.compilation.transformed_density import (
    ConditionalDensity,
    TransformedDensity,
    with_identity_transform,
)
from autorep.cost import CostTracker
from autorep.effects.detection import Effect, Hierarchy
from autorep.graph.traversal import GRAPH_LOCK
from autorep.options import Initvals
from autorep.pilot.initial_points import draw_initial_points
from autorep.pilot.state import PilotState
from autorep.plan import Plan
from autorep.plan.alignment import to_variable_order
from autorep.plan.effect_plan import EffectPlan
from autorep.sampling.nutpie_backend import NutsDefaults
from autorep.transforms.centering import Centering
from autorep.transforms.parameterization import (
    Parameterization,
    Values,
    build_parameterization,
    select_discrete_values,
)


@dataclass(frozen=True, eq=False)
class PlanResult:
    """The result of planning.

    Only the conditional method has a density already. The others compile theirs on request, since
    `make_plan` and ``pm.sample`` need none, and the model may have no gradient.
    """

    plan: Plan
    hierarchy: Hierarchy
    initial_values: Sequence[Values]  # for each chain, without jitter
    pilot_state: PilotState | None  # None if the final run does not continue the pilot's chains
    nuts_defaults: NutsDefaults

    @property
    def conditional_density(self) -> ConditionalDensity | None:
        state = self._conditional_state
        return state.target if state else None

    def build_parameterization(self) -> Parameterization:
        if target := self.conditional_density:
            return target.parameterization
        centerings = {}
        if self.plan.method != "original":
            pairs = zip(self.hierarchy.effects.values(), self.plan.effects, strict=True)
            centerings = {
                effect.variable: _create_centering(effect, effect_plan)
                for effect, effect_plan in pairs
            }
        discrete_values = (
            self.pilot_state.target.parameterization.discrete_values
            if self.pilot_state
            else select_discrete_values(self.hierarchy.graph, self.initial_values[0])
        )
        return build_parameterization(
            self.hierarchy, centerings=centerings, discrete_values=discrete_values
        )

    def create_nutpie_inputs(
        self, rng: np.random.Generator, cost: CostTracker
    ) -> tuple[TransformedDensity, Sequence[np.ndarray]]:
        """Return the density, and an initial point for each chain."""
        if state := self._conditional_state:
            return state.target, state.chain_points
        density = CompiledDensity(self.build_parameterization(), cost)
        if chain_values := self._compute_chain_values():
            points = [density.parameterization.compute_point(values) for values in chain_values]
        else:
            points = draw_initial_points(density, self.initial_values, rng)
        return with_identity_transform(density), points

    def create_pymc_inputs(
        self, user_initvals: Initvals, jacobian_name: str
    ) -> tuple[pm.Model, Initvals]:
        """Return the ``model`` and ``initvals`` for ``pm.sample``."""
        if self.plan.method == "original":
            return self.hierarchy.graph.model, user_initvals
        model, convert_values = self.export_model(jacobian_name)
        chain_values = self._compute_chain_values() or self.initial_values
        return model, [convert_values(values) for values in chain_values]

    def export_model(self, jacobian_name: str | None = None) -> ExportedModel:
        """With ``jacobian_name``, the model has its log Jacobian as that Deterministic."""
        with GRAPH_LOCK:
            if target := self.conditional_density:
                return export_conditional_density(target, jacobian_name)
            return export_parameterization(
                self.build_parameterization(), self.initial_values[0], jacobian_name
            )

    @property
    def _conditional_state(self) -> PilotState | None:
        return self.pilot_state if self.plan.method == "conditional" else None

    def _compute_chain_values(self) -> list[Values]:
        """Return the last values of the pilot's chains; none if it exceeded a diagnostic limit."""
        state = self.pilot_state
        if state is None or state.exceeds_diagnostic_limits:
            return []
        return [state.target.parameterization.compute_values(each) for each in state.chain_points]


def _create_centering(effect: Effect, effect_plan: EffectPlan) -> Centering:
    return Centering(
        weight=to_variable_order(effect, effect_plan.centering),
        scale=to_variable_order(effect, np.nan_to_num(effect_plan.scale, nan=1)),
        location=to_variable_order(effect, np.nan_to_num(effect_plan.location)),
    )
