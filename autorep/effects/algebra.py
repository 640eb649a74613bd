"""Symbolic analysis of an expression: its sign, its domain and its linear coefficients."""

from collections.abc import Collection, Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Prod, Sum

from autorep.graph.indexing import get_moved_inputs, is_identity_op, is_matrix_product
from autorep.graph.model_graph import FreeVariable, ModelGraph
from autorep.graph.traversal import (
    Tensor,
    find_dependents,
    get_inputs,
    get_op,
    get_operands,
    get_scalar_op,
    traverse_postorder,
)

_NONNEGATIVE_OPS = (ps.Exp, ps.Sqrt, ps.Sqr, ps.Abs, ps.Softplus, ps.Sigmoid)
# The output is non-negative if every input is.
_SIGN_PRESERVING_OPS = (
    ps.Mul, ps.TrueDiv, ps.Add, ps.Reciprocal, ps.Cast, ps.Identity, ps.Log1p, Sum, Prod,
)  # fmt: skip
_NONNEGATIVE_TRANSFORMS = ("log", "logodds", "simplex", "log_exp_m1")
# Defined for all real inputs.
_TOTAL_OPS = (
    ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Cast, ps.Identity, ps.Second, ps.Exp, ps.Sqr, ps.Softplus,
    ps.Sigmoid, ps.Tanh, ps.ArcSinh, Sum, CumOp,
)  # fmt: skip
# For each op that is defined wherever one input is positive, the index of that input.
_POSITIVE_INPUT_INDICES = {ps.Log: 0, ps.Sqrt: 0, ps.Pow: 0, ps.Reciprocal: 0, ps.TrueDiv: 1}
# At plus or minus this unconstrained value, the interval transform returns its exact bounds.
_SATURATING_VALUE = 1e3


def is_nonnegative(expression: Tensor, graph: ModelGraph) -> bool:
    """Return whether ``expression`` is provably non-negative at every point."""
    return all(
        _is_nonnegative_leaf(variable, graph)
        for variable in traverse_postorder([expression], _get_sign_inputs)
        if not _get_sign_inputs(variable)
    )


def is_defined_everywhere(
    expression: Tensor, free_variables: Collection[FreeVariable], graph: ModelGraph
) -> bool:
    """Return whether ``expression`` is provably defined for all values of ``free_variables``."""
    varying = find_dependents((variable.symbol for variable in free_variables), [expression])
    for variable in traverse_postorder([expression]):
        if varying.isdisjoint(get_operands(variable)):
            continue
        node = variable.owner
        op = get_scalar_op(variable) or node.op
        if type(op) in _POSITIVE_INPUT_INDICES:
            operand = node.inputs[_POSITIVE_INPUT_INDICES[type(op)]]
            if operand in varying and not is_nonnegative(operand, graph):
                return False
        elif not (isinstance(op, _TOTAL_OPS) or is_matrix_product(op) or get_moved_inputs(node)):
            return False
    return True


def extract_coefficient(expression: Tensor, x: Tensor) -> Tensor | None:
    """Return ``a`` if ``expression`` is elementwise ``a * x + b`` and contains ``x``, else None."""
    coefficients: dict[Variable, Tensor] = {x: pt.ones(())}
    for variable in traverse_postorder([expression]):
        inputs = get_inputs(variable)
        terms = [coefficients[operand] for operand in inputs if operand in coefficients]
        if not terms:
            continue
        op = get_scalar_op(variable)
        if isinstance(op, ps.Add):
            coefficients[variable] = pt.add(*terms)
        elif isinstance(op, ps.Sub):
            coefficients[variable] = coefficients.get(inputs[0], 0) - coefficients.get(inputs[1], 0)
        elif isinstance(op, ps.Neg):
            coefficients[variable] = -terms[0]
        elif isinstance(op, ps.Mul) and len(terms) == 1:
            multipliers = [operand for operand in inputs if operand not in coefficients]
            coefficients[variable] = pt.mul(terms[0], *multipliers)
        elif isinstance(op, ps.TrueDiv) and inputs[1] not in coefficients:
            coefficients[variable] = terms[0] / inputs[1]
        elif is_identity_op(get_op(variable)):
            coefficients[variable] = terms[0]
        else:
            return None
    return coefficients.get(expression)


def _get_sign_inputs(variable: Variable) -> Sequence[Variable]:
    """Return inputs such that ``variable`` is non-negative if all of them are."""
    node = variable.owner
    if node is None:
        return ()
    op = get_scalar_op(variable) or node.op
    if isinstance(op, ps.Pow):
        return node.inputs[:1]
    return node.inputs if isinstance(op, _SIGN_PRESERVING_OPS) else get_moved_inputs(node)


def _is_nonnegative_leaf(leaf: Variable, graph: ModelGraph) -> bool:
    if leaf in graph.by_symbol:
        return _has_nonnegative_support(graph.by_symbol[leaf], graph)
    if isinstance(get_scalar_op(leaf), _NONNEGATIVE_OPS):
        return True
    return not graph.find_parents(leaf) and bool(np.all(graph.evaluator.evaluate(leaf) >= 0))


def _has_nonnegative_support(variable: FreeVariable, graph: ModelGraph) -> bool:
    if variable.transform != "interval" or graph.find_parents(variable.constrain):
        return variable.transform in _NONNEGATIVE_TRANSFORMS
    # The interval transform is monotone, so it is enough to test both bounds.
    evaluators = [
        graph.create_evaluator(np.full(other.value_shape, value) for other in graph.free_variables)
        for value in (-_SATURATING_VALUE, _SATURATING_VALUE)
    ]
    return all((evaluator.evaluate(variable.symbol) >= 0).all() for evaluator in evaluators)
