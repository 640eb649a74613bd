"""The records that the stages of the pilot pass to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autorep.compilation.transformed_density import ConditionalDensity
from autorep.cost import CostTracker
from autorep.graph.model_graph import FreeVariable
from autorep.log import log_progress
from autorep.options import PilotConfig, RunOptions
from autorep.pilot.informativeness import GroupStatistics, compute_field_statistics
from autorep.pilot.short_run import RoundStatistics


@dataclass(frozen=True, eq=False)
class PilotContext:
    """The inputs that are the same for every stage of one call."""

    options: RunOptions
    config: PilotConfig
    rng: np.random.Generator
    cost: CostTracker

    def log_progress(self, message: str) -> None:
        log_progress(message, quiet=self.options.quiet)


@dataclass(frozen=True, eq=False)
class PilotState:
    """The measurements so far. Points are in the parameterization of ``target``."""

    target: ConditionalDensity
    draws: np.ndarray  # typical points, from all chains
    chain_points: Sequence[np.ndarray]  # the current point of each chain
    observation_counts: Mapping[FreeVariable, np.ndarray]
    elementwise_statistics: Mapping[FreeVariable, GroupStatistics]  # effects outside the field
    last_round: RoundStatistics | None = None
    exceeded_limits: Sequence[str] = ()  # a description of each that the last round exceeded

    @property
    def exceeds_diagnostic_limits(self) -> bool:
        return bool(self.exceeded_limits)

    def compute_group_statistics(self) -> dict[FreeVariable, GroupStatistics]:
        field_statistics = compute_field_statistics(self.target, np.median(self.draws, axis=0))
        return field_statistics | dict(self.elementwise_statistics)
