"""Check, with PyMC and NumPy alone, that new log density = old log density + log Jacobian."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace


def _compile_function(inputs, outputs):
    outputs = [pt.as_tensor(each, allow_xtensor_conversion=True) for each in outputs]
    return pytensor.function(inputs, outputs, mode="FAST_COMPILE", on_unused_input="ignore")


def estimate_jacobian(function, x, step=1e-5):
    """Return the Jacobian of ``function`` at ``x``, by central finite differences."""
    columns = [
        (function(x + step * direction) - function(x - step * direction)) / (2 * step)
        for direction in np.eye(len(x))
    ]
    return np.transpose(columns)


class ModelPair:
    """A model and its reparameterized form, as functions of a position.

    A position is the flat vector of the reparameterized model's continuous value variables.
    """

    def __init__(self, original, reparameterized):
        self._initial_values = reparameterized.initial_point(random_seed=0)
        self._value_names = [value.name for value in reparameterized.value_vars]
        self._continuous_names = [value.name for value in reparameterized.continuous_value_vars]
        self.initial_position = np.concatenate(
            [self._initial_values[name].ravel() for name in self._continuous_names]
        )
        self.size = len(self.initial_position)
        self._is_continuous = [
            value in original.continuous_value_vars for value in original.value_vars
        ]

        new_inputs = reparameterized.value_vars
        constrained = reparameterized.replace_rvs_by_values(
            [reparameterized[rv.name] for rv in original.free_RVs]
        )
        self._compute_constrained = _compile_function(new_inputs, constrained)
        self._compute_new_logp = _compile_function(new_inputs, [reparameterized.logp()])
        self._compute_original_logp = _compile_function(original.value_vars, [original.logp()])

        placeholders = {rv: rv.type() for rv in original.free_RVs}
        unconstrained = [
            transform.forward(rv, *rv.owner.inputs) if transform else rv
            for rv in original.free_RVs
            for transform in [original.rvs_to_transforms[rv]]
        ]
        self._compute_unconstrained = _compile_function(
            list(placeholders.values()), clone_replace(unconstrained, placeholders)
        )

    def compute_log_density(self, position):
        """Return the log density of the reparameterized model."""
        return float(self._compute_new_logp(*self._split_position(position))[0])

    def compute_residual(self, position):
        """Return new log density - (original log density + log Jacobian)."""
        jacobian = estimate_jacobian(self._compute_original_position, position)
        sign, log_jacobian = np.linalg.slogdet(jacobian)
        original = float(self._compute_original_logp(*self._compute_original_values(position))[0])
        assert sign != 0
        assert np.isfinite(original)
        return self.compute_log_density(position) - original - log_jacobian

    def _split_position(self, position):
        """Return an array for each value variable; a discrete one keeps its initial value."""
        ends = np.cumsum([self._initial_values[name].size for name in self._continuous_names])
        segments = dict(zip(self._continuous_names, np.split(position, ends[:-1]), strict=True))
        values = self._initial_values | segments
        return [
            values[name].reshape(self._initial_values[name].shape) for name in self._value_names
        ]

    def _compute_original_values(self, position):
        constrained = self._compute_constrained(*self._split_position(position))
        return self._compute_unconstrained(*constrained)

    def _compute_original_position(self, position):
        values = zip(self._compute_original_values(position), self._is_continuous, strict=True)
        return np.concatenate([value.ravel() for value, is_continuous in values if is_continuous])


def assert_density_identity(original, reparameterized, point_count=2, jitter_scale=0.7):
    """Assert the identity at random positions near the initial one, and return the `ModelPair`."""
    pair = ModelPair(original, reparameterized)
    rng = np.random.default_rng(7)
    for _ in range(point_count):
        position = pair.initial_position + jitter_scale * rng.normal(size=pair.size)
        assert abs(pair.compute_residual(position)) < 2e-5
    return pair


def assert_transformed_density_matches(density, pair):
    """Assert the value, gradient and inverse of the `TransformedDensity` that nutpie samples."""
    position = 0.7 * np.random.default_rng(8).normal(size=pair.size)
    value, gradient = density.compute_log_density(position)
    np.testing.assert_allclose(value, pair.compute_log_density(position), rtol=1e-9, atol=1e-8)
    expected_gradient = estimate_jacobian(lambda x: density.compute_log_density(x)[0], position)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-4, atol=1e-4)
    point = density.apply_forward(position)
    np.testing.assert_allclose(density.apply_inverse(point), position, atol=1e-6)
