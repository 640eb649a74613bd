"""The marginal transform of one hyperparameter."""

import numpy as np
from scipy import stats

from autorep.transforms import kernel
from autorep.transforms.marginal import TEMPERING_FACTOR, fit_marginal_transform


def test_fit_marginal_transform_maps_normal_quantiles_to_those_of_skewed_density():
    def compute_log_gamma_density(x):
        return (2 * x - np.exp(x)) / TEMPERING_FACTOR, (2 - np.exp(x)) / TEMPERING_FACTOR

    transform = fit_marginal_transform(compute_log_gamma_density, 3.0, 0.01)
    quantiles = np.log(stats.gamma(2).ppf(stats.norm.cdf(kernel.KNOTS)))
    np.testing.assert_allclose(transform.values[2:-2], quantiles[2:-2], atol=0.03)
    knots = [transform.apply_inverse(value) for value in transform.values]
    np.testing.assert_allclose(knots, kernel.KNOTS, atol=1e-9)
