"""A short run of NUTS and its statistics, for the pilot's rounds and trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pymc.exceptions import SamplingError

from autorep.compilation.transformed_density import TransformedDensity
from autorep.compilation.workspace import Workspace
from autorep.errors import PilotError
from autorep.options import PilotConfig
from autorep.sampling.nutpie_chains import Chain, ChainSettings, ChainStatistics, run_chains
from autorep.sampling.reachability import FailedStep

# Leapfrog steps per draw on independent Normals: max(_MIN_STEP_COUNT, _STEP_FACTOR * size**0.25).
_MIN_STEP_COUNT = 7
_STEP_FACTOR = 2.5
MIN_DENOMINATOR = 1e-300


@dataclass(frozen=True, eq=False)
class RoundStatistics:
    """The draws of a short run after its warm-up."""

    points: np.ndarray  # by chain and draw
    mean_step_count: float  # leapfrog steps per draw
    divergence_rate: float
    depth_hit_rate: float  # the fraction of draws that reached the maximum tree depth
    failed_steps: list[FailedStep]

    @property
    def pooled_points(self) -> np.ndarray:
        return self.points.reshape(-1, self.points.shape[-1])

    def compute_max_autocorrelation(self) -> float:
        """Return the largest autocorrelation at lag 1 over the coordinates."""
        centered = self.points - self.points.mean(axis=(0, 1))
        mean_squared_jumps = np.square(np.diff(centered, axis=1)).mean(axis=(0, 1))
        variances = centered.var(axis=(0, 1))
        return float(1 - np.min(mean_squared_jumps / np.maximum(2 * variances, MIN_DENOMINATOR)))

    def list_exceeded_limits(self, config: PilotConfig) -> list[str]:
        checks = (
            ("divergence rate", self.divergence_rate, config.max_divergence_rate),
            ("rate of maximum tree depth", self.depth_hit_rate, config.max_depth_hit_rate),
            ("autocorrelation", self.compute_max_autocorrelation(), config.max_autocorrelation),
        )
        return [
            f"{name} {value:.3g} exceeds {limit:g}"
            for name, value, limit in checks
            if value > limit
        ]


def run_short_chains(
    target: TransformedDensity,
    initial_points: Sequence[np.ndarray],
    settings: ChainSettings,
    rng: np.random.Generator,
) -> RoundStatistics:
    positions = [target.compute_initial_position(point) for point in initial_points]
    if not all(map(target.is_finite_at, positions)):
        raise PilotError("the transformed density is not finite at a pilot chain's initial point")
    try:
        results = run_chains(target, positions, settings, rng, _transform_draws)
    except SamplingError as error:
        raise PilotError(f"in the pilot, {error}") from None
    points, chains = zip(*results, strict=True)

    def compute_mean(name: str) -> float:
        return float(np.mean([chain.get_after_warmup(name) for chain in chains]))

    return RoundStatistics(
        points=np.array(points),
        mean_step_count=compute_mean("n_steps"),
        divergence_rate=compute_mean("diverging"),
        depth_hit_rate=compute_mean("maxdepth_reached"),
        failed_steps=[step for chain in chains for step in chain.failed_steps],
    )


def predict_step_count(size: int) -> float:
    """Return the leapfrog steps per draw that NUTS takes on ``size`` independent Normals."""
    return max(_MIN_STEP_COUNT, _STEP_FACTOR * size**0.25)


def scale_tree_depth(depth: int, size: int) -> int:
    """Increase a tree depth for small models so that it suits ``size`` coordinates."""
    return depth + math.ceil(math.log2(predict_step_count(size) / _MIN_STEP_COUNT))


def _transform_draws(chain: Chain, workspace: Workspace) -> tuple[np.ndarray, ChainStatistics]:
    positions = chain.positions[chain.statistics.warmup_count :]
    points = np.empty_like(positions)
    for point, position in zip(points, positions, strict=True):
        workspace.apply_forward(position)
        point[:] = workspace.point
    return points, chain.statistics
