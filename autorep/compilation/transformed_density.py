"""The density that NUTS samples: a compiled density composed with the kernel's transform."""

from dataclasses import replace

import numpy as np

from autorep.compilation.density import CompiledDensity
from autorep.compilation.workspace import KernelAddressTable, Workspace
from autorep.transforms.conditional import ConditionalTransform, IdentityTransform, Preconditioner
from autorep.transforms.parameterization import Parameterization

_LARGE_FIELD_SIZE = 500
_MAX_RESET_MAGNITUDE = 3.0  # a coordinate beyond this may indicate another mode


class TransformedDensity[T: ConditionalTransform | IdentityTransform]:
    """A density of the sampler's position. Not thread-safe: each chain has its own `Workspace`."""

    def __init__(self, density: CompiledDensity, transform: T) -> None:
        self.density = density
        self.transform = transform
        self.arrays = transform.pack_arrays()
        self.table = KernelAddressTable(
            self.arrays, transform.layout, density.prior_function, density.density_function
        )
        self._workspace = Workspace(self.table)

    @property
    def parameterization(self) -> Parameterization:
        return self.density.parameterization

    @property
    def has_large_field(self) -> bool:
        return self.parameterization.field_size > _LARGE_FIELD_SIZE

    def compute_log_density(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log density, or -inf on failure, and its gradient."""
        self.density.cost.gradient_count += 1
        return self._workspace.compute_log_density(position)

    def is_finite_at(self, position: np.ndarray) -> bool:
        return bool(np.isfinite(self.compute_log_density(position)[0]))

    def apply_forward(self, position: np.ndarray) -> np.ndarray:
        """Return the point for the sampler's ``position``; NaN where the transform is undefined."""
        if np.isnan(self._workspace.apply_forward(position)):
            return np.full(len(position), np.nan)
        return self._workspace.point.copy()

    def apply_inverse(self, point: np.ndarray) -> np.ndarray:
        """Return the sampler's position for ``point``."""
        layout = self.transform.layout
        phi = point[: self.parameterization.hyperparameter_count]
        w = np.zeros(0)
        if layout.field_size:
            residual = (point - self._compute_conditional_mean(phi))[len(phi) :][layout.order]
            upper = layout.extract_upper_factor(self._workspace.get_segment("p"))
            w = upper @ residual * self._workspace.get_segment("conditional_scales")
        return self.transform.preconditioner.apply_inverse(phi, w, layout.order)

    def compute_initial_position(self, point: np.ndarray) -> np.ndarray:
        """Return the position at which a chain that continues from ``point`` begins its warm-up.

        nutpie's first mass matrix is the magnitude of the initial gradient. In a large field some
        gradient is always near zero, and warm-up would begin with trees of maximum depth. At -1
        and 1 a standard Normal gives the correct mass matrix.
        """
        position = self.apply_inverse(point)
        if not self.has_large_field:
            return position
        is_field = np.arange(len(position)) >= self.parameterization.hyperparameter_count
        is_reset = is_field & (np.abs(position) < _MAX_RESET_MAGNITUDE)
        reset = np.where(is_reset, np.copysign(1.0, position), position)
        min_log_density = self.compute_log_density(position)[0] - len(position)
        return reset if self.compute_log_density(reset)[0] > min_log_density else position

    def compute_conditional_scales(self, phi: np.ndarray) -> np.ndarray:
        """Return each field coordinate's scale, given ``phi`` and those eliminated after it."""
        self._compute_conditional_mean(phi)
        return self._workspace.get_segment("conditional_scales")[self.transform.layout.position]

    def _compute_conditional_mean(self, phi: np.ndarray) -> np.ndarray:
        """Return the point at ``w = 0``, and leave the factor of ``P(phi)`` in the workspace."""
        order = self.transform.layout.order
        position = self.transform.preconditioner.apply_inverse(phi, np.zeros(len(order)), order)
        return self.apply_forward(position)


type ConditionalDensity = TransformedDensity[ConditionalTransform]


def with_identity_transform(density: CompiledDensity) -> TransformedDensity[IdentityTransform]:
    return TransformedDensity(density, IdentityTransform(density.parameterization.size))


def with_preconditioner(
    target: ConditionalDensity, preconditioner: Preconditioner
) -> ConditionalDensity:
    return TransformedDensity(
        target.density, replace(target.transform, preconditioner=preconditioner)
    )
