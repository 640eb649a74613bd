"""A model as tensor expressions, with one symbol for each free variable."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import get_underlying_scalar_constant_value
from pytensor.tensor.type import TensorType

from autorep.graph.dynamic_shapes import mark_dynamic_shapes
from autorep.graph.evaluation import Evaluator
from autorep.graph.traversal import (
    Tensor,
    apply_to_groups,
    get_scalar_op,
    has_float_dtype,
    substitute_variables,
    traverse_postorder,
)


@dataclass(frozen=True, eq=False)
class FreeVariable:
    """A free random variable. Its expressions may use the symbols of other free variables."""

    name: str
    symbol: Tensor  # the variable on its constrained scale
    value: Tensor  # the variable on PyMC's unconstrained scale
    constrain: Tensor  # `symbol` as a function of `value`
    unconstrain: Tensor  # `value` as a function of `symbol`
    log_jacobian: Tensor  # the summed log Jacobian determinant of `constrain`
    log_prior: Tensor
    distribution: Tensor
    transform: str | None  # the name of a built-in PyMC transform, or "custom"
    shape: tuple[int, ...]
    value_shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of unconstrained elements."""
        return math.prod(self.value_shape)

    @property
    def is_discrete(self) -> bool:
        return not has_float_dtype(self.symbol)


@dataclass(frozen=True, eq=False)
class ModelGraph:
    """The expressions of ``model``, in terms of the symbols of ``free_variables``."""

    model: pm.Model
    free_variables: tuple[FreeVariable, ...]
    likelihoods: dict[str, Tensor]  # the log densities of observed variables, and Potentials
    observed: dict[str, Tensor]  # the distributions of observed variables
    deterministics: dict[str, Tensor]
    evaluator: Evaluator  # at an arbitrary point, so valid only for data and shapes

    @cached_property
    def by_symbol(self) -> dict[Tensor, FreeVariable]:
        return {variable.symbol: variable for variable in self.free_variables}

    def find_parents(self, *expressions: Variable) -> set[FreeVariable]:
        """Return the free variables whose symbols occur in ``expressions``."""
        return {
            self.by_symbol[variable]
            for variable in traverse_postorder(expressions)
            if variable in self.by_symbol
        }

    def create_evaluator(self, values: Iterable[np.ndarray]) -> Evaluator:
        """Return an evaluator at ``values``, the unconstrained value of each free variable."""
        point = {
            variable.value: np.asarray(value, variable.value.dtype)
            for variable, value in zip(self.free_variables, values, strict=True)
        }
        return Evaluator(point, self.evaluator.definitions, self.evaluator.shapes)

    def get_axis_labels(
        self, name: str, shape: tuple[int, ...]
    ) -> tuple[tuple[Hashable, ...], ...]:
        """Return the coords of each axis of the variable ``name``, or indices if it has none."""
        dims = self.model.named_vars_to_dims.get(name, (None,) * len(shape))
        coords = [self.model.coords.get(dim) for dim in dims]
        return tuple(
            tuple(labels if labels is not None and len(labels) == length else range(length))
            for labels, length in zip(coords, shape, strict=True)
        )


def read_model(model: pm.Model) -> ModelGraph:
    """Convert ``model`` to a `ModelGraph` without modifying it."""
    if not model.free_RVs:
        raise ValueError("The model has no free variables to sample.")
    symbols = {rv: create_symbol_like(rv, rv.name) for rv in model.free_RVs}
    values = {rv: create_symbol_like(model.rvs_to_values[rv], rv.name) for rv in model.free_RVs}
    substitutions = {rv: convert_to_type_of(rv, symbol) for rv, symbol in symbols.items()}
    log_densities = _build_log_densities(model, substitutions)
    substitutions |= {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}

    def convert_expressions(expressions: list[Variable]) -> list[Tensor]:
        tensors = lower_xtensors(substitute_variables(expressions, substitutions))
        return mark_dynamic_shapes(tensors, [*symbols.values(), *values.values()])

    rv_groups = [
        [*_build_transform_expressions(model, rv, values[rv]), _clone_rv(rv)]
        for rv in model.free_RVs
    ]
    *rv_groups, log_priors, likelihoods, observed, deterministics = apply_to_groups(
        convert_expressions,
        [
            *rv_groups,
            log_densities[: len(model.free_RVs)],
            log_densities[len(model.free_RVs) :] + model.potentials,
            [_clone_rv(rv) for rv in model.observed_RVs],
            model.deterministics,
        ],
    )

    evaluator = Evaluator()
    free_variables = []
    for rv, rv_group, log_prior in zip(model.free_RVs, rv_groups, log_priors, strict=True):
        constrain, unconstrain, log_jacobian, distribution = rv_group
        shape = evaluator.shapes[symbols[rv]] = evaluator.infer_shape(distribution)
        value_shape = evaluator.infer_shape(unconstrain)
        evaluator.values[values[rv]] = np.zeros(value_shape, values[rv].dtype)
        evaluator.definitions[symbols[rv]] = constrain
        free_variables.append(
            FreeVariable(
                name=rv.name,
                symbol=symbols[rv],
                value=values[rv],
                constrain=constrain,
                unconstrain=unconstrain,
                log_jacobian=log_jacobian.sum(),
                log_prior=log_prior,
                distribution=distribution,
                transform=_get_transform_name(model.rvs_to_transforms[rv]),
                shape=shape,
                value_shape=value_shape,
            )
        )
    return ModelGraph(
        model=model,
        free_variables=tuple(free_variables),
        likelihoods=_key_by_name(model.observed_RVs + model.potentials, likelihoods),
        observed=_key_by_name(model.observed_RVs, observed),
        deterministics=_key_by_name(model.deterministics, deterministics),
        evaluator=evaluator,
    )


def convert_to_type_of(variable: Variable, tensor: Tensor) -> Variable:
    """Return ``tensor``, with the named dims of ``variable`` if that comes from ``pymc.dims``."""
    if isinstance(variable.type, TensorType):
        return tensor
    from pytensor.xtensor import as_xtensor

    return as_xtensor(tensor, dims=variable.type.dims)


def as_tensor(variable: Variable) -> Tensor:
    return pt.as_tensor(variable, allow_xtensor_conversion=True)


def create_symbol_like(variable: Variable, name: str, dtype: str | None = None) -> Tensor:
    # `pt.tensor(name)` would try to parse a name such as "1|Subject" as a dtype.
    return TensorType(dtype or variable.type.dtype, variable.type.shape)(name)


def lower_xtensors(expressions: list[Variable]) -> list[Tensor]:
    """Rewrite the ops of ``pymc.dims`` in ``expressions`` to tensor ops."""
    tensors = [as_tensor(expression) for expression in expressions]
    if any(hasattr(variable.type, "dims") for variable in ancestors(tensors)):
        return rewrite_graph(tensors, include=("lower_xtensor",), clone=True)
    return tensors


def _key_by_name(variables: Sequence[Variable], expressions: Sequence[Tensor]) -> dict[str, Tensor]:
    return dict(zip((variable.name for variable in variables), expressions, strict=True))


def _clone_rv(rv: Variable) -> Variable:
    """Return a copy of ``rv``, which remains a distribution when ``rv`` is substituted."""
    return rv.owner.clone().outputs[rv.index]


def _build_log_densities(model: pm.Model, symbols: dict[Variable, Variable]) -> list[Variable]:
    """Return PyMC's log density of each free and each observed variable, without transforms."""
    placeholders = {rv: rv.type() for rv in model.free_RVs}
    log_densities = transformed_conditional_logp(
        model.free_RVs + model.observed_RVs,
        rvs_to_values=model.rvs_to_values | placeholders,
        rvs_to_transforms={},
    )
    substitutions = {placeholder: symbols[rv] for rv, placeholder in placeholders.items()}
    for variable in traverse_postorder(log_densities):
        if _is_redundant_check(variable):  # it would cost a pass over the data
            substitutions[variable] = pt.full(variable.owner.inputs[0].shape, np.True_)
    return substitute_variables(log_densities, substitutions)


def _is_redundant_check(variable: Variable) -> bool:
    """Return whether ``variable`` is a comparison that always holds, as ``sigmoid(x) <= 1``."""
    comparison = get_scalar_op(variable)
    if not isinstance(comparison, ps.GE | ps.LE):
        return False
    operand, bound = variable.owner.inputs
    bound_value = get_underlying_scalar_constant_value(bound, raise_not_constant=False)
    if isinstance(bound_value, Variable) or not all(bound.type.broadcastable):
        return False
    if isinstance(comparison, ps.GE):
        return bound_value <= 0 and isinstance(get_scalar_op(operand), ps.Exp | ps.Sigmoid)
    return bound_value >= 1 and isinstance(get_scalar_op(operand), ps.Sigmoid)


def _build_transform_expressions(model: pm.Model, rv: Variable, value: Tensor) -> list[Variable]:
    """Return the backward transform of ``rv``, the forward transform and the log Jacobian."""
    transform = model.rvs_to_transforms[rv]
    if transform is None:
        return [value, rv, pt.zeros(())]
    typed_value = convert_to_type_of(model.rvs_to_values[rv], value)
    inputs = rv.owner.inputs
    return [
        rv.type.filter_variable(transform.backward(typed_value, *inputs), allow_convert=True),
        transform.forward(rv, *inputs),
        transform.log_jac_det(typed_value, *inputs),
    ]


def _get_transform_name(transform: Transform | None) -> str | None:
    if transform is None:
        return None
    return transform.name if type(transform).__module__.startswith("pymc.") else "custom"
