"""The elementwise transform: centered, non-centered or partially centered, group by group."""

from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt

from autorep.effects.detection import Effect
from autorep.effects.scale_factors import DiagonalFactor
from autorep.graph.traversal import Tensor

_MIN_RELATIVE_COEFFICIENT = 1e-10


class Centering(NamedTuple):
    """Arrays shaped like an effect. ``scale`` and ``location`` only keep ``eta`` near 0 +- 1."""

    weight: np.ndarray  # lambda: 0 is non-centered, 1 centered
    scale: np.ndarray
    location: np.ndarray

    @classmethod
    def create_noncentered(cls, shape: tuple[int, ...]) -> Centering:
        return cls(np.zeros(shape), np.ones(shape), np.zeros(shape))


class ElementwiseTransform:
    """``effect = loc + r^(1 - lam) (s0 eta - lam (loc - m0))``, with ``r = scale / s0``.

    For a multivariate effect, ``loc`` and ``scale`` are each element's given those before it.
    """

    def __init__(self, effect: Effect, centering: Centering) -> None:
        self.effect = effect
        value = effect.variable.value
        # A zero-sum effect has a coordinate for every group but the last.
        free_groups = tuple(slice(length) for length in effect.variable.value_shape)
        # Shared variables, so that other values need no recompilation. JAX needs unique names.
        self.weight, self.scale, self.location = (
            pytensor.shared(
                np.array(array[free_groups], float),
                f"autorep_{value.name}_{name}",
                shape=value.type.shape,
            )
            for name, array in centering._asdict().items()
        )
        self.mean_shift = effect.mean - self.location
        log_ratio = pt.log(effect.factor.diagonal) - pt.log(self.scale)
        # The coefficient of z in eta. Its floor keeps z from being rounded off against the mean.
        floor = _MIN_RELATIVE_COEFFICIENT * self.weight * abs(self.mean_shift) / self.scale
        self.coefficient = pt.exp(self.weight * log_ratio) + floor

    @property
    def log_jacobian(self) -> Tensor:
        return (pt.log(self.effect.factor.diagonal) - pt.log(self.coefficient)).sum()

    def apply_forward(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the deviation ``u`` and the standardized ``z``."""
        factor = self.effect.factor
        mean_weight = self.weight / (self.scale * self.coefficient)
        z = eta / self.coefficient - mean_weight * self.mean_shift
        u = factor.solve_recurrence(1 - mean_weight * factor.diagonal, factor.diagonal * z)
        if not isinstance(factor, DiagonalFactor):
            z -= mean_weight * (u - factor.diagonal * factor.apply_inverse(u))
        return u, z

    def apply_inverse(self, u: Tensor, z: Tensor) -> Tensor:
        """Return ``eta``."""
        conditional_shift = self.mean_shift + (u - self.effect.factor.diagonal * z)
        return self.coefficient * z + self.weight * conditional_shift / self.scale
