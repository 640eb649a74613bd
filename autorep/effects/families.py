"""The location and scale of each distribution family, on PyMC's unconstrained scale.

A rule is registered for a distribution and the transform that it expects. A rule without a
``standard_log_density`` only selects coordinates: PyMC's own density is evaluated, so the rule
cannot change the posterior.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import scipy.sparse as sp
from pymc.distributions.timeseries import AutoRegressiveRV, RandomWalkRV
from pymc.logprob.abstract import _logprob
from pytensor.graph.basic import Constant
from pytensor.graph.op import Op
from pytensor.scalar import Second
from pytensor.tensor import TensorLike
from pytensor.tensor.elemwise import DimShuffle

from autorep.effects.basis import Basis
from autorep.effects.scale_factors import (
    BandedFactor,
    CholeskyFactor,
    DiagonalFactor,
    ScaleFactor,
    SparseFactor,
)
from autorep.graph.evaluation import Evaluator
from autorep.graph.indexing import is_identity_op
from autorep.graph.model_graph import FreeVariable
from autorep.graph.traversal import Tensor, get_op, get_scalar_op, traverse_postorder

_HALF_LOG_2PI = math.log(2 * math.pi) / 2


# For each likelihood family, the index of the scale among its distribution parameters.
_SCALE_PARAMETER_INDICES = {
    pm.Normal.rv_type: 1,
    pm.LogNormal.rv_type: 1,
    pm.StudentT.rv_type: 2,
    pm.Laplace.rv_type: 1,
    pm.Cauchy.rv_type: 1,
    pm.Logistic.rv_type: 1,
    pm.TruncatedNormal.rv_type: 1,
    pm.SkewNormal.rv_type: 1,
    pm.MvNormal.rv_type: 1,
}


@dataclass(frozen=True, eq=False)
class Prior:
    """``value = loc + factor(z)``, with ``z`` exactly or nearly independent of the parents.

    A rule may give numbers for ``loc`` and ``information``, and omit ``basis``. `match_prior`
    converts them to tensors and sets the basis.
    """

    loc: TensorLike
    factor: ScaleFactor
    information: TensorLike = 1.0  # the precision of the Normal approximation of z
    # The summed log density of z. Unlike PyMC's log density, it is accurate at a very small scale.
    standard_log_density: Callable[[Tensor], Tensor] | None = None
    degrees_of_freedom: Tensor | None = None  # set if the tails are those of a Student t
    basis: Basis | None = None
    is_additive: bool = True  # whether `value` is the variable itself, not a function of it
    is_one_sided: bool = False  # whether `value` is the log of the distance from a single bound


@dataclass(frozen=True)
class _RuleContext:
    """The arguments of a rule other than the distribution parameters."""

    op: Op
    shape: tuple[int, ...]
    value: Tensor
    evaluator: Evaluator

    def expand_dims(self, tensor: TensorLike) -> Tensor:
        """Prepend axes to ``tensor`` until it has as many as the variable."""
        return pt.atleast_Nd(pt.as_tensor(tensor), n=len(self.shape))

    def create_diagonal_factor(self, scale: TensorLike) -> DiagonalFactor:
        return DiagonalFactor(self.expand_dims(scale))


# Takes a _RuleContext and the distribution parameters. Returns None if it does not apply.
type _Rule = Callable[..., Prior | None]

# For each type of op, the name of the expected transform and the rule.
_RULES: dict[type, tuple[str | None, _Rule]] = {}


def _register_rule(op_type: type, transform: str | None = None) -> Callable[[_Rule], _Rule]:
    def register_function(rule: _Rule) -> _Rule:
        _RULES[op_type] = (transform, rule)
        return rule

    return register_function


def match_prior(variable: FreeVariable, evaluator: Evaluator) -> Prior | str:
    """Return the prior of ``variable``, or the reason why no rule applies to it."""
    rv, axis_order = _unwrap_rv(variable.distribution)
    op = get_op(rv)
    family_name = getattr(op, "_print_name", (type(op).__name__,))[0]
    if type(op) in _RULES:
        transform, rule = _RULES[type(op)]
        if variable.transform != transform:
            return (
                f"it has the transform {variable.transform!r}, and a {family_name} is rewritten "
                "only under its default one"
            )
        parameters = _get_parameters(rv, axis_order)
        context = _RuleContext(op, variable.shape, variable.value, evaluator)
        prior = None if parameters is None else rule(context, *parameters)
        if prior is not None:
            return replace(
                prior,
                loc=context.expand_dims(prior.loc),
                information=context.expand_dims(prior.information),
                basis=prior.basis or Basis(variable.value_shape),
            )
    return (
        f"autorep has no rule for this {family_name}; it can be rewritten if you build it from a "
        "supported family"
    )


def get_noise_scale(distribution: Tensor) -> Tensor | None:
    """Return the scale parameter of an observed variable's distribution, if it has one."""
    rv, _ = _unwrap_rv(distribution)
    index = _SCALE_PARAMETER_INDICES.get(type(get_op(rv)))
    return None if index is None else rv.owner.op.dist_params(rv.owner)[index]


def _unwrap_rv(distribution: Tensor) -> tuple[Tensor, list[int] | None]:
    """Return the random variable below the transposes of ``pymc.dims``, and their axis order."""
    axis_order = None
    while True:
        op = get_op(distribution)
        if isinstance(op, DimShuffle) and op.is_transpose:
            axis_order = [op.new_order[axis] for axis in axis_order or range(distribution.ndim)]
        elif not is_identity_op(op):
            return distribution, axis_order
        distribution = distribution.owner.inputs[0]


def _get_parameters(rv: Tensor, axis_order: list[int] | None) -> list[Tensor] | None:
    """Return the parameters of ``rv`` in ``axis_order``; None if they cannot be transposed."""
    op = rv.owner.op
    is_series = isinstance(op, RandomWalkRV | AutoRegressiveRV)
    inputs = rv.owner.inputs if is_series else op.dist_params(rv.owner)
    parameters = [_remove_broadcast(parameter) for parameter in inputs]
    if axis_order is None or axis_order == sorted(axis_order):
        return parameters
    if op.ndim_supp > 0:
        return None
    return [pt.atleast_Nd(parameter, n=rv.ndim).dimshuffle(axis_order) for parameter in parameters]


def _remove_broadcast(parameter: Tensor) -> Tensor:
    """Remove PyMC's broadcast of a mean against its covariance, which is no real dependence."""
    op = get_op(parameter)
    if isinstance(op, DimShuffle) and op.is_left_expand_dims:
        return op(_remove_broadcast(parameter.owner.inputs[0]))
    if isinstance(get_scalar_op(parameter), Second):
        return _remove_broadcast(parameter.owner.inputs[1])
    return parameter


# Location-scale families


def _create_gaussian_prior(context: _RuleContext, loc: TensorLike, factor: ScaleFactor) -> Prior:
    log_normalizer = context.value.size * _HALF_LOG_2PI
    return Prior(loc, factor, standard_log_density=lambda z: -0.5 * pt.sum(z**2) - log_normalizer)


def _create_standard_log_density(
    context: _RuleContext, *shape_parameters: Tensor
) -> Callable[[Tensor], Tensor]:
    """Return PyMC's log density for the family, with location 0 and scale 1."""
    parameters = (*shape_parameters, pt.zeros(()), pt.ones(()))
    return lambda z: _logprob(context.op, (z,), None, None, *parameters).sum()


@_register_rule(pm.Normal.rv_type)
def _match_normal(context: _RuleContext, mu: Tensor, sigma: Tensor) -> Prior:
    return _create_gaussian_prior(context, mu, context.create_diagonal_factor(sigma))


@_register_rule(pm.LogNormal.rv_type, "log")
def _match_log_normal(context: _RuleContext, mu: Tensor, sigma: Tensor) -> Prior:
    return replace(
        _create_gaussian_prior(context, mu, context.create_diagonal_factor(sigma)),
        is_additive=False,
    )


@_register_rule(pm.StudentT.rv_type)
def _match_student_t(context: _RuleContext, nu: Tensor, mu: Tensor, sigma: Tensor) -> Prior:
    factor = context.create_diagonal_factor(sigma)
    information = (nu + 1) / (nu + 3)
    return Prior(
        mu, factor, information, _create_standard_log_density(context, nu), degrees_of_freedom=nu
    )


@_register_rule(pm.Cauchy.rv_type)
def _match_cauchy(context: _RuleContext, loc: Tensor, scale: Tensor) -> Prior:
    factor = context.create_diagonal_factor(scale)
    return Prior(
        loc, factor, 1 / 2, _create_standard_log_density(context), degrees_of_freedom=pt.ones(())
    )


@_register_rule(pm.Laplace.rv_type)
def _match_laplace(context: _RuleContext, loc: Tensor, scale: Tensor) -> Prior:
    return Prior(
        loc, context.create_diagonal_factor(scale), 1 / 2, _create_standard_log_density(context)
    )


@_register_rule(pm.Logistic.rv_type)
def _match_logistic(context: _RuleContext, loc: Tensor, scale: Tensor) -> Prior:
    return Prior(
        loc, context.create_diagonal_factor(scale), 1 / 3, _create_standard_log_density(context)
    )


# Skewed families, centered at their mean


@_register_rule(pm.Gumbel.rv_type)
def _match_gumbel(context: _RuleContext, mu: Tensor, beta: Tensor) -> Prior:
    return Prior(
        mu + np.euler_gamma * beta, context.create_diagonal_factor(beta), information=6 / math.pi**2
    )


@_register_rule(pm.Moyal.rv_type)
def _match_moyal(context: _RuleContext, mu: Tensor, sigma: Tensor) -> Prior:
    mean = mu + (np.euler_gamma + math.log(2)) * sigma
    return Prior(mean, context.create_diagonal_factor(sigma), information=2 / math.pi**2)


@_register_rule(pm.SkewNormal.rv_type)
def _match_skew_normal(context: _RuleContext, mu: Tensor, sigma: Tensor, alpha: Tensor) -> Prior:
    shift = math.sqrt(2 / math.pi) * alpha / pt.sqrt(1 + alpha**2)
    return Prior(mu + sigma * shift, context.create_diagonal_factor(sigma * pt.sqrt(1 - shift**2)))


# Positive and bounded families, by a Laplace approximation on the unconstrained scale


def _create_laplace_approximation(
    context: _RuleContext, mode: Tensor, precision: TensorLike
) -> Prior:
    return Prior(mode, context.create_diagonal_factor(1 / pt.sqrt(precision)), is_additive=False)


@_register_rule(pm.HalfNormal.rv_type, "log")
def _match_half_normal(context: _RuleContext, loc: Tensor, sigma: Tensor) -> Prior:
    return _create_laplace_approximation(context, pt.log(sigma), 2.0)


@_register_rule(pm.HalfCauchy.rv_type, "log")
@_register_rule(pm.Exponential.rv_type, "log")
def _match_exponential_or_half_cauchy(context: _RuleContext, scale: Tensor) -> Prior:
    return _create_laplace_approximation(context, pt.log(scale), 1.0)


@_register_rule(pm.HalfStudentT.rv_type, "log")
def _match_half_student_t(context: _RuleContext, nu: Tensor, sigma: Tensor) -> Prior:
    return _create_laplace_approximation(context, pt.log(sigma), 2 * nu / (nu + 1))


@_register_rule(pm.Weibull.rv_type, "log")
def _match_weibull(context: _RuleContext, alpha: Tensor, beta: Tensor) -> Prior:
    return _create_laplace_approximation(context, pt.log(beta), alpha**2)


@_register_rule(pm.Gamma.rv_type, "log")
def _match_gamma(context: _RuleContext, alpha: Tensor, scale: Tensor) -> Prior:
    return _create_laplace_approximation(context, pt.log(alpha * scale), alpha)


@_register_rule(pm.InverseGamma.rv_type, "log")
def _match_inverse_gamma(context: _RuleContext, alpha: Tensor, beta: Tensor) -> Prior:
    return _create_laplace_approximation(context, pt.log(beta / alpha), alpha)


@_register_rule(pm.Beta.rv_type, "logodds")
def _match_beta(context: _RuleContext, alpha: Tensor, beta: Tensor) -> Prior:
    return _create_laplace_approximation(
        context, pt.log(alpha / beta), alpha * beta / (alpha + beta)
    )


@_register_rule(pm.TruncatedNormal.rv_type, "interval")
def _match_truncated_normal(
    context: _RuleContext, mu: Tensor, sigma: Tensor, lower: Tensor, upper: Tensor
) -> Prior | None:
    # Let x be the distance from one bound, and d that of mu. The density of log(x) has its mode
    # where x (x - d) = sigma^2, with precision 1 + (x / sigma)^2. With two bounds, the log odds is
    # the difference of two such terms.
    modes = [
        pt.arcsinh(sign * (mu - bound) / (2 * sigma))
        for sign, bound in ((1, lower), (-1, upper))
        if np.isfinite(context.evaluator.evaluate(bound)).all()
    ]
    if not modes:
        return None
    mode = modes[0] - modes[1] if len(modes) == 2 else modes[0] + pt.log(sigma)
    scale = pt.add(*(pt.sqrt(pt.sigmoid(-2 * bound_mode)) for bound_mode in modes))
    return Prior(
        mode, context.create_diagonal_factor(scale), is_additive=False, is_one_sided=len(modes) == 1
    )


# Multivariate families


def _create_covariance_factor(context: _RuleContext, covariance: Tensor) -> ScaleFactor:
    leaves = (variable for variable in traverse_postorder([covariance]) if variable.owner is None)
    if all(isinstance(leaf, Constant) for leaf in leaves):
        matrix = context.evaluator.evaluate(covariance)
        # A diagonal factor lets the model's own Cholesky product match as the manual scale.
        if not np.tril(matrix, -1).any():
            return context.create_diagonal_factor(
                np.sqrt(np.diagonal(matrix, 0, -2, -1), dtype=float)
            )
    if all(covariance.type.broadcastable[:-2]):
        covariance = covariance.squeeze(tuple(range(covariance.ndim - 2)))
    ndim = len(context.shape)
    return CholeskyFactor(pt.linalg.cholesky(covariance), ndim - 1, ndim)


@_register_rule(pm.MvNormal.rv_type)
def _match_mv_normal(context: _RuleContext, mu: Tensor, covariance: Tensor) -> Prior:
    return _create_gaussian_prior(context, mu, _create_covariance_factor(context, covariance))


@_register_rule(pm.MvStudentT.rv_type)
def _match_mv_student_t(context: _RuleContext, nu: Tensor, mu: Tensor, scale: Tensor) -> Prior:
    nu = nu[..., None]
    size = context.shape[-1]
    information = (nu + size) / (nu + size + 2)
    return Prior(
        mu,
        _create_covariance_factor(context, scale),
        information=information,
        degrees_of_freedom=nu,
    )


@_register_rule(pm.ZeroSumNormal.rv_type, "zerosum")
def _match_zero_sum_normal(context: _RuleContext, sigma: Tensor, support_shape: Tensor) -> Prior:
    basis = Basis(context.shape, context.op.ndim_supp, is_zero_sum=True)
    sigma = context.expand_dims(sigma)
    gram_matrix = sp.coo_array(basis.core_matrix.T @ basis.core_matrix)
    factor = SparseFactor(sigma, ((1 / sigma**2, gram_matrix),))
    return replace(_create_gaussian_prior(context, 0.0, factor), basis=basis)


def _build_graph_matrices(
    context: _RuleContext, weights: Tensor
) -> tuple[sp.coo_array, sp.coo_array]:
    """Return the degree matrix and the adjacency matrix of the neighborhood graph."""
    size = context.shape[-1]
    adjacency = sp.coo_array(np.reshape(context.evaluator.evaluate(weights), (size, size)) * 1.0)
    return sp.coo_array(sp.diags_array(adjacency.sum(axis=0))), adjacency


@_register_rule(pm.CAR.rv_type)
def _match_car(
    context: _RuleContext, mu: Tensor, weights: Tensor, alpha: Tensor, tau: Tensor, _: Tensor
) -> Prior:
    degree_matrix, adjacency = _build_graph_matrices(context, weights)
    alpha = context.expand_dims(alpha[..., None])
    tau = context.expand_dims(tau[..., None])
    scale = 1 / pt.sqrt(tau * context.expand_dims(np.maximum(degree_matrix.diagonal(), 1)))
    return Prior(mu, SparseFactor(scale, ((tau, degree_matrix), (-tau * alpha, adjacency))))


@_register_rule(pm.ICAR.rv_type)
def _match_icar(
    context: _RuleContext, weights: Tensor, sigma: Tensor, total_sd: Tensor
) -> Prior | None:
    if len(context.shape) > 1:
        return None
    degree_matrix, adjacency = _build_graph_matrices(context, weights)
    basis = Basis(context.shape, summed_axis_count=1)
    (size,) = context.shape
    laplacian = sp.coo_array(basis.core_matrix.T @ (degree_matrix - adjacency) @ basis.core_matrix)
    # The soft constraint on the sum involves only the last cumulative sum.
    sum_penalty = sp.coo_array(([1.0], ([size - 1], [size - 1])), shape=(size, size))
    terms = (
        (context.expand_dims(1 / sigma**2), laplacian),
        (context.expand_dims(1 / (total_sd * size) ** 2), sum_penalty),
    )
    scale = sigma / pt.sqrt(np.maximum(degree_matrix.diagonal(), 1))
    return Prior(0.0, SparseFactor(scale, terms), basis=basis)


# Time series


class _Moments(NamedTuple):
    """The Normal approximation of the initial values or the innovations of a time series."""

    loc: TensorLike
    scale: TensorLike
    information: TensorLike


# Initial values of an unsupported family get a unit scale and add nothing to the precision.
_UNKNOWN_MOMENTS = _Moments(loc=0.0, scale=1.0, information=0.0)


def _match_moments(context: _RuleContext, distribution: Tensor) -> _Moments | None:
    """Return the moments of an unnamed univariate ``distribution``, if a rule applies to it."""
    op = get_op(distribution)
    if type(op) not in _RULES or distribution.owner.op.ndim_supp > 0:
        return None
    _, rule = _RULES[type(op)]
    component = replace(context, op=op, shape=context.evaluator.infer_shape(distribution))
    prior = rule(component, *(_get_parameters(distribution, None) or []))
    if prior is None or not prior.is_additive:
        return None
    moments = (prior.loc, prior.factor.diagonal, prior.information)
    return _Moments(*map(component.expand_dims, moments))


def _is_normal(distribution: Tensor) -> bool:
    return type(get_op(distribution)) is pm.Normal.rv_type


def _create_series_prior(
    context: _RuleContext,
    initial: _Moments | None,
    innovation: _Moments,
    lags: list[Tensor],
    order: int,
    is_normal: bool,
) -> Prior:
    """Return the prior of a series of ``order`` initial values followed by innovations."""
    initial = initial or _UNKNOWN_MOMENTS
    # `value.shape` would be circular, since the value will be defined in terms of this factor.
    lengths = zip(context.shape, context.value.type.shape, strict=True)
    *batch_shape, step_count = (
        pytensor.shared(length, f"autorep_{context.value.name}_length_{axis}")
        if static_length is None
        else length
        for axis, (length, static_length) in enumerate(lengths)
    )

    def concatenate_steps(initial_value: TensorLike, step_value: TensorLike) -> Tensor:
        head = pt.broadcast_to(initial_value, (*batch_shape, order))
        tail = pt.broadcast_to(step_value, (*batch_shape, step_count - order))
        return pt.concatenate([head, tail], axis=-1)

    factor = BandedFactor(
        diagonal=concatenate_steps(initial.scale, innovation.scale),
        axis=len(context.shape) - 1,
        lags=tuple(concatenate_steps(0.0, lag) for lag in lags),
        drift=concatenate_steps(initial.loc, innovation.loc),
    )
    if is_normal:
        return _create_gaussian_prior(context, 0.0, factor)
    return Prior(0.0, factor, concatenate_steps(initial.information, innovation.information))


@_register_rule(RandomWalkRV)
def _match_random_walk(
    context: _RuleContext, init_dist: Tensor, innovation_dist: Tensor, steps: Tensor
) -> Prior | None:
    def match_with_time_axis_last(distribution: Tensor) -> _Moments | None:
        moments = _match_moments(context, distribution)
        return moments and _Moments(*(pt.moveaxis(moment, 0, -1) for moment in moments))

    innovation = match_with_time_axis_last(innovation_dist)
    if innovation is None:
        return None
    initial = match_with_time_axis_last(init_dist)
    is_normal = _is_normal(init_dist) and _is_normal(innovation_dist)
    return _create_series_prior(context, initial, innovation, lags=[], order=1, is_normal=is_normal)


@_register_rule(AutoRegressiveRV)
def _match_autoregression(
    context: _RuleContext, rho: Tensor, sigma: Tensor, init_dist: Tensor, *_: Tensor
) -> Prior:
    order = context.op.ar_order
    lags = [rho[..., index, None] for index in range(order + context.op.constant_term)]
    constant = lags.pop(0) if context.op.constant_term else 0.0
    innovation = _Moments(loc=constant, scale=sigma[..., None], information=1.0)
    initial = _match_moments(context, init_dist)
    return _create_series_prior(context, initial, innovation, lags, order, _is_normal(init_dist))
