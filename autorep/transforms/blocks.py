"""The coordinates of one variable, and its prior density in them."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters

from autorep.effects.detection import Effect
from autorep.effects.scale_factors import apply_factor, is_diagonal
from autorep.graph.model_graph import FreeVariable, ModelGraph, create_symbol_like
from autorep.graph.traversal import Tensor
from autorep.transforms import lkj
from autorep.transforms.centering import Centering, ElementwiseTransform
from autorep.transforms.kernel import MIN_RELATIVE_SCALE


@dataclass(frozen=True, eq=False)
class Block:
    """One variable's part of a flat point, from the index ``start`` on."""

    variable: FreeVariable
    start: int
    coordinate: Tensor
    substitutions: dict[Tensor, Tensor]  # the variable, in terms of `coordinate` and its parents
    inverse: Tensor  # the coordinate, in terms of the model's variables
    log_prior: Tensor  # the variable's prior density in this coordinate
    log_jacobian: Tensor  # from this coordinate to PyMC's unconstrained value

    @property
    def index_slice(self) -> slice:
        return slice(self.start, self.start + self.variable.size)

    def extract_coordinate[T: (np.ndarray, Tensor)](self, point: T) -> T:
        return point[self.index_slice].reshape(self.variable.value_shape)


def build_identity_block(variable: FreeVariable, start: int) -> Block:
    """The coordinate is PyMC's unconstrained value."""
    coordinate = _create_coordinate(variable)
    substitutions = {variable.value: coordinate}
    log_prior = _build_original_log_prior(variable)
    return Block(
        variable, start, coordinate, substitutions, variable.value, log_prior, pt.zeros(())
    )


def build_lkj_block(variable: FreeVariable, start: int) -> Block:
    """The coordinate holds log standard deviations and atanh partial correlations."""
    coordinate = _create_coordinate(variable)
    packed, log_jacobian = lkj.to_packed(coordinate, variable.size)
    inverse = lkj.from_packed(variable.value, variable.size)
    log_prior = _build_original_log_prior(variable) + log_jacobian
    return Block(
        variable, start, coordinate, {variable.value: packed}, inverse, log_prior, log_jacobian
    )


def build_deviation_block(effect: Effect, start: int, graph: ModelGraph) -> Block:
    """The coordinate is the deviation ``u``, in the effect's basis."""
    variable = effect.variable
    basis = effect.basis
    coordinate = _create_coordinate(variable)
    raw_deviation = _remove_manual_scale(effect, basis.to_deviations(coordinate))
    if basis.is_zero_sum:
        substitutions = {variable.symbol: raw_deviation, variable.value: variable.unconstrain}
    else:
        substitutions = {variable.value: effect.prior.loc + raw_deviation}
    inverse = basis.to_coordinates(build_full_deviation(effect))
    z = effect.prior.factor.apply_inverse(raw_deviation)
    densities = _build_densities(effect, z, basis.log_volume, graph)
    return Block(variable, start, coordinate, substitutions, inverse, *densities)


def build_elementwise_block(
    effect: Effect, centering: Centering, start: int, graph: ModelGraph
) -> Block:
    """The coordinate is the ``eta`` of an `ElementwiseTransform`."""
    value = effect.variable.value
    prior = effect.prior
    eta = _create_coordinate(effect.variable)
    transform = ElementwiseTransform(effect, centering)
    u, z = transform.apply_forward(eta)
    # Inverting a manual random walk or Cholesky product would cancel where a scale is tiny.
    raw_deviation = (
        prior.factor.diagonal * z if is_diagonal(prior.factor) else _remove_manual_scale(effect, u)
    )
    inverse = transform.apply_inverse(
        build_deviation(effect, value), prior.factor.apply_inverse(value - prior.loc)
    )
    densities = _build_densities(effect, z, transform.log_jacobian, graph)
    substitutions = {value: prior.loc + raw_deviation}
    return Block(effect.variable, start, eta, substitutions, inverse, *densities)


def build_deviation(effect: Effect, value: Tensor) -> Tensor:
    """Return ``u`` in terms of ``value``, which stands for the effect's free variable."""
    raw_deviation = value - effect.prior.loc
    if effect.manual_scale is None:
        return raw_deviation
    return apply_factor(effect.manual_scale, raw_deviation)


def build_full_deviation(effect: Effect) -> Tensor:
    """Return ``u`` for every group, including the one that a zero-sum transform drops."""
    variable = effect.variable
    return build_deviation(effect, variable.symbol if effect.basis.is_zero_sum else variable.value)


def pad_dropped_groups(values: np.ndarray, variable: FreeVariable) -> np.ndarray:
    """Extend the last axes from ``value_shape`` to ``shape`` by repeating the last group."""
    widths = [(0, 0)] * (values.ndim - len(variable.shape))
    widths += [(0, n - m) for n, m in zip(variable.shape, variable.value_shape, strict=True)]
    return np.pad(values, widths, "edge") if widths else values


def _create_coordinate(variable: FreeVariable) -> Tensor:
    return create_symbol_like(variable.value, variable.name, "float64")


def _build_original_log_prior(variable: FreeVariable) -> Tensor:
    return variable.log_prior.sum() + variable.log_jacobian


def _remove_manual_scale(effect: Effect, u: Tensor) -> Tensor:
    return u if effect.manual_scale is None else effect.manual_scale.apply_inverse(u)


def _build_densities(
    effect: Effect, z: Tensor, log_jacobian: Tensor | float, graph: ModelGraph
) -> tuple[Tensor, Tensor]:
    """Return a block's ``log_prior`` and ``log_jacobian``, given the log Jacobian towards ``u``."""
    variable = effect.variable
    prior = effect.prior

    def sum_log(diagonal: Tensor) -> Tensor:
        return pt.log(diagonal).sum() * (variable.value.size / diagonal.size)

    log_jacobian = pt.as_tensor(log_jacobian, dtype="float64")
    if effect.manual_scale is not None:
        log_jacobian -= sum_log(effect.manual_scale.diagonal)
    scale = prior.factor.diagonal
    if prior.standard_log_density is not None:
        density = prior.standard_log_density(z) - sum_log(scale)
        density = check_parameters(density, scale > 0, msg="scale > 0")
    elif graph.find_parents(scale):
        # PyMC's density gets only the rounded value, and is flat in z once rounding erases z.
        is_precise = (scale > MIN_RELATIVE_SCALE * abs(prior.loc)).all()
        density = pt.switch(is_precise, _build_original_log_prior(variable), -np.inf)
    else:
        density = _build_original_log_prior(variable)
    return density + log_jacobian, log_jacobian
