"""Tracing of which log density terms depend on which elements of the free variables.

A sparse Jacobian pattern is propagated forward through the graph. It has a row for each element of
an expression and a column for each element of a tracked variable. The result gives the observation
count of each group and the sparsity pattern of the Hessian. A variable is *untraced* once it passes
through an op that has no propagation rule, or whose pattern is too dense.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import scipy.sparse as sp
from pytensor.graph.basic import Apply, Variable
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Sum
from pytensor.tensor.special import LogSoftmax, LogSumExp, Softmax

from autorep.effects.detection import Hierarchy
from autorep.effects.scale_factors import is_diagonal
from autorep.graph.indexing import (
    NO_INDEX,
    Axis,
    broadcast_indices,
    enumerate_elements,
    enumerate_indices,
    evaluate_index,
    get_moved_inputs,
    get_reduced_shape,
    is_identity_op,
    is_increment_op,
    is_matrix_product,
    propagate_indices,
)
from autorep.graph.model_graph import FreeVariable, ModelGraph
from autorep.graph.traversal import (
    Tensor,
    get_op,
    get_operands,
    get_scalar_op,
    has_float_dtype,
    traverse_postorder,
)

_MAX_JACOBIAN_ENTRIES = 30_000_000
_MAX_HESSIAN_PRODUCTS = 10 * _MAX_JACOBIAN_ENTRIES  # multiplications in J'J for one term
# The number of elements that one term may couple. The conditional transform supports no larger
# dense block.
_MAX_COUPLED_ELEMENTS = 2000
# This many multiplications in a matrix product cost as much as one elementwise operation.
_MATRIX_PRODUCT_SPEEDUP = 4


@dataclass(frozen=True, eq=False)
class Dependencies:
    """How the log density depends on the tracked variables."""

    column_slices: dict[FreeVariable, slice]  # each variable's columns in `hessian_pattern`
    observation_counts: dict[FreeVariable, np.ndarray]  # NaN for an untraced variable
    hessian_pattern: sp.csr_array  # nonzero for each pair of elements that share a term
    untraced_variables: set[FreeVariable]  # these may have entries outside `hessian_pattern`
    evaluation_cost: int  # the number of elements that one evaluation of the density computes


class _JacobianPattern(NamedTuple):
    matrix: sp.csr_array
    untraced_variables: frozenset[FreeVariable]
    # Raw variables of manually written random walks and Cholesky products. Their columns represent
    # the output of that mixing op, so they pass through it unchanged.
    raw_variables: frozenset[FreeVariable]


class _PatternTooDenseError(Exception):
    """A pattern would exceed `_MAX_JACOBIAN_ENTRIES`."""


def trace_dependencies(hierarchy: Hierarchy, tracked: Sequence[FreeVariable]) -> Dependencies:
    """Trace ``tracked`` through the likelihoods, and the priors of variables that are no effect."""
    graph = hierarchy.graph
    likelihood_terms = _split_terms(graph.likelihoods.values(), graph)
    prior_terms = _split_terms(
        (other.log_prior for other in graph.free_variables if other not in hierarchy.effects), graph
    )
    terms = likelihood_terms + prior_terms
    tracer = _JacobianTracer(hierarchy, tracked)
    tracer.trace_terms(terms)

    counts = np.zeros(tracer.column_count)
    for pattern in tracer.get_patterns(likelihood_terms):
        counts += np.bincount(pattern.matrix.indices, minlength=tracer.column_count)
        for variable in pattern.untraced_variables:
            counts[tracer.column_slices[variable]] = np.nan

    hessian_pattern = sp.eye_array(tracer.column_count, format="csr")
    untraced_variables: set[FreeVariable] = set()
    for pattern in tracer.get_patterns(terms):
        untraced_variables |= pattern.untraced_variables
        if _has_dense_hessian(pattern.matrix):
            untraced_variables |= tracer.find_variables([pattern])
        else:
            hessian_pattern = hessian_pattern + pattern.matrix.T @ pattern.matrix
    return Dependencies(
        column_slices=tracer.column_slices,
        observation_counts={
            variable: counts[columns] for variable, columns in tracer.column_slices.items()
        },
        hessian_pattern=sp.csr_array(hessian_pattern),
        untraced_variables=untraced_variables,
        evaluation_cost=tracer.evaluation_cost,
    )


def _has_dense_hessian(jacobian: sp.csr_array) -> bool:
    row_lengths = np.diff(jacobian.indptr).astype(float)
    return (
        row_lengths.max(initial=0) > _MAX_COUPLED_ELEMENTS
        or row_lengths @ row_lengths > _MAX_HESSIAN_PRODUCTS
    )


def _split_terms(log_densities: Iterable[Tensor], graph: ModelGraph) -> list[Tensor]:
    return [term for log_density in log_densities for term in _split_sum(log_density, graph)]


def _split_sum(log_density: Tensor, graph: ModelGraph) -> Iterator[Tensor]:
    """Yield the terms below the outermost sums, which would make all elements appear coupled."""
    stack = [log_density]
    while stack:
        term = stack.pop()
        scalar_op = get_scalar_op(term)
        if _is_full_sum(term) or is_identity_op(get_op(term)):
            stack.append(term.owner.inputs[0])
        elif term.ndim == 0 and isinstance(scalar_op, ps.Add | ps.Sub | ps.Neg | ps.Mul):
            operands = [operand for operand in term.owner.inputs if graph.find_parents(operand)]
            is_linear = len(operands) == 1 or not isinstance(scalar_op, ps.Mul)
            if is_linear and any(map(_is_full_sum, traverse_postorder(operands))):
                stack += operands
            else:
                yield term
        else:
            yield term


def _is_full_sum(variable: Variable) -> bool:
    return isinstance(get_op(variable), Sum) and variable.ndim == 0


def _select_rows(matrix: sp.csr_array, row_indices: np.ndarray) -> sp.csr_array:
    """Return the rows of ``matrix`` at ``row_indices``, with an empty row for `NO_INDEX`."""
    indptr = np.append(matrix.indptr, matrix.indptr[-1])
    shape = (matrix.shape[0] + 1, matrix.shape[1])
    return sp.csr_array((matrix.data, matrix.indices, indptr), shape=shape)[row_indices.ravel()]


def _gather_rows(matrix: sp.csr_array, row_indices: np.ndarray) -> sp.csr_array:
    """Apply `_select_rows`, unless repeated rows would make the result too large."""
    row_lengths = np.append(np.diff(matrix.indptr), 0)
    if row_lengths[row_indices].sum() > _MAX_JACOBIAN_ENTRIES:
        raise _PatternTooDenseError
    return _select_rows(matrix, row_indices)


def _scatter_rows(matrix: sp.csr_array, row_indices: np.ndarray, row_count: int) -> sp.csr_array:
    """Add row ``i`` of ``matrix`` to row ``row_indices.flat[i]`` of a zero matrix."""
    size = row_indices.size
    entries = (np.ones(size, np.float32), (row_indices.ravel(), np.arange(size)))
    return sp.csr_array(entries, shape=(row_count, size)) @ matrix


def _add_matrices(matrices: Iterable[sp.csr_array]) -> sp.csr_array:
    return reduce(operator.add, matrices)


class _JacobianTracer:
    """Computes the Jacobian pattern of each variable of a graph, in topological order."""

    def __init__(self, hierarchy: Hierarchy, tracked: Sequence[FreeVariable]) -> None:
        self.effects = hierarchy.effects
        self.graph = hierarchy.graph
        self.evaluator = self.graph.evaluator
        self.tracked = tracked
        self.seeds = {self._get_seed(variable): variable for variable in tracked}
        self.column_offsets = np.cumsum([0, *map(self.evaluator.infer_size, self.seeds)])
        self.column_slices = {
            variable: slice(*self.column_offsets[index : index + 2])
            for index, variable in enumerate(tracked)
        }
        self.column_count = int(self.column_offsets[-1])
        self.patterns: dict[Variable, _JacobianPattern] = {}
        # Everything that depends on any free variable, tracked or not.
        self.varying: set[Variable] = {variable.value for variable in self.graph.free_variables}
        self.evaluation_cost = 0

    def trace_terms(self, terms: list[Tensor]) -> None:
        """Fill ``patterns`` and ``evaluation_cost`` for ``terms`` and their ancestors."""
        for variable in traverse_postorder(terms, self._get_inputs):
            inputs = self._get_inputs(variable)
            if variable in self.seeds or self.varying.intersection(inputs):
                self.varying.add(variable)
                self.evaluation_cost += self._estimate_cost(variable)
            input_patterns = self.get_patterns(inputs)
            if variable in self.seeds:
                self.patterns[variable] = self._create_seed_pattern(variable, inputs)
            elif input_patterns and variable.owner is None:
                self.patterns[variable] = input_patterns[0]
            elif input_patterns and has_float_dtype(variable):
                self.patterns[variable] = self._create_output_pattern(variable, input_patterns)

    def get_patterns(self, variables: Iterable[Variable]) -> list[_JacobianPattern]:
        """Return the patterns of those ``variables`` that depend on a tracked variable."""
        return [self.patterns[variable] for variable in variables if variable in self.patterns]

    def find_variables(self, patterns: Iterable[_JacobianPattern]) -> frozenset[FreeVariable]:
        """Return the tracked variables that have a nonzero column in ``patterns``."""
        variables: set[FreeVariable] = set()
        for pattern in patterns:
            columns = np.flatnonzero(np.bincount(pattern.matrix.indices))
            indices = np.unique(np.searchsorted(self.column_offsets, columns, side="right") - 1)
            variables.update(self.tracked[index] for index in indices)
        return frozenset(variables)

    def _get_seed(self, variable: FreeVariable) -> Tensor:
        """Return the tensor whose elements are the columns of ``variable``."""
        is_zero_sum = variable in self.effects and self.effects[variable].basis.is_zero_sum
        return variable.symbol if is_zero_sum else variable.value

    def _estimate_cost(self, variable: Variable) -> int:
        size = self.evaluator.infer_size(variable)
        if is_matrix_product(get_op(variable)):
            inner_length = self.evaluator.infer_shape(variable.owner.inputs[0])[-1]
            return size * inner_length // _MATRIX_PRODUCT_SPEEDUP
        return size

    def _get_inputs(self, variable: Variable) -> Sequence[Variable]:
        if variable in self.seeds:
            effect = self.effects.get(self.seeds[variable])
            return [effect.prior.loc, effect.prior.factor.diagonal] if effect else []
        if variable in self.graph.by_symbol:
            return [self.graph.by_symbol[variable].constrain]
        if isinstance(get_scalar_op(variable), ps.Second):  # the first input gives only a shape
            return variable.owner.inputs[1:]
        return get_operands(variable)

    def _create_seed_pattern(self, seed: Variable, inputs: Sequence[Variable]) -> _JacobianPattern:
        variable = self.seeds[seed]
        first_column = self.column_slices[variable].start
        size = self.evaluator.infer_size(seed)
        identity = sp.eye_array(size, self.column_count, k=first_column, format="csr")
        parents = [parent for parent in inputs if parent in self.patterns]
        manual_scale = self.effects[variable].manual_scale if variable in self.effects else None
        is_raw = manual_scale is not None and not is_diagonal(manual_scale)
        return _JacobianPattern(
            matrix=sum((self._broadcast_rows(parent, seed) for parent in parents), identity),
            untraced_variables=frozenset().union(
                *(self.patterns[parent].untraced_variables for parent in parents)
            ),
            raw_variables=frozenset([variable] if is_raw else []),
        )

    def _create_output_pattern(
        self, output: Variable, input_patterns: list[_JacobianPattern]
    ) -> _JacobianPattern:
        untraced = frozenset().union(*(pattern.untraced_variables for pattern in input_patterns))
        raw_variables = frozenset().union(*(pattern.raw_variables for pattern in input_patterns))
        if (
            raw_variables
            and (matrix := self._trace_mixing_op(output.owner, raw_variables)) is not None
        ):
            untraced |= self.find_variables(input_patterns) - raw_variables
            return _JacobianPattern(matrix, untraced, frozenset())
        try:
            matrix = self._trace_op(output)
        except _PatternTooDenseError:
            matrix = None
        if matrix is None:
            untraced |= self.find_variables(input_patterns)
            matrix = sp.csr_array((self.evaluator.infer_size(output), self.column_count))
        return _JacobianPattern(matrix, untraced, raw_variables)

    def _trace_mixing_op(
        self, node: Apply, raw_variables: frozenset[FreeVariable]
    ) -> sp.csr_array | None:
        """Pass the columns of ``raw_variables`` through ``node``, if it is their mixing op."""
        is_mixing_op = isinstance(node.op, CumOp | Scan) or is_matrix_product(node.op)
        if not is_mixing_op or len(node.outputs) > 1:
            return None
        size = self.evaluator.infer_size(node.outputs[0])
        matrices = [
            pattern.matrix for pattern in self.get_patterns(node.inputs) if pattern.raw_variables
        ]
        if any(matrix.shape[0] > size for matrix in matrices):
            return None
        # The innovations of a scan lack the row of its initial state, so align the last rows.
        total = _add_matrices(
            _select_rows(matrix, np.maximum(np.arange(size) - size + matrix.shape[0], NO_INDEX))
            for matrix in matrices
        )
        column_mask = np.zeros(self.column_count)
        for variable in raw_variables:
            column_mask[self.column_slices[variable]] = 1
        return sp.csr_array(total @ sp.diags_array(column_mask))

    def _trace_op(self, output: Variable) -> sp.csr_array | None:
        """Return the pattern matrix of ``output``, or None if its op has no rule."""
        node = output.owner
        op = node.op
        if is_identity_op(op) and node.inputs[0] in self.patterns:
            return self.patterns[node.inputs[0]].matrix
        if isinstance(op, Elemwise):
            return self._trace_elemwise(output)
        if moved_inputs := [x for x in dict.fromkeys(get_moved_inputs(node)) if x in self.patterns]:
            return self._trace_moved_inputs(output, moved_inputs)
        if is_increment_op(op):
            return self._trace_increment(node)
        if isinstance(op, CAReduce | LogSumExp):
            return self._reduce_rows(node.inputs[0], op.axis)
        if isinstance(op, Softmax | LogSoftmax):
            return self._reduce_and_broadcast_rows(node.inputs[0], op.axis, output)
        return self._trace_matrix_product(output) if is_matrix_product(op) else None

    def _trace_elemwise(self, output: Variable) -> sp.csr_array:
        inputs = self._get_inputs(output)
        # Inputs that share a matrix are added once.
        operands = {id(self.patterns[x].matrix): x for x in inputs if x in self.patterns}
        matrix = _add_matrices(self._broadcast_rows(x, output) for x in operands.values())
        if isinstance(get_scalar_op(output), ps.Mul):  # a zero in the data removes the dependence
            for factor in (self.evaluator.evaluate(x) for x in inputs if x not in self.varying):
                if not np.all(factor):
                    row_indices = enumerate_elements(output, self.evaluator)
                    matrix = _select_rows(matrix, np.where(factor != 0, row_indices, NO_INDEX))
        return matrix

    def _trace_moved_inputs(self, output: Variable, inputs: list[Variable]) -> sp.csr_array:
        row_offsets = np.cumsum([0, *map(self.evaluator.infer_size, inputs)])
        row_indices = {
            variable: enumerate_elements(variable, self.evaluator) + offset
            for variable, offset in zip(inputs, row_offsets, strict=False)
        }
        stacked = sp.vstack([self.patterns[variable].matrix for variable in inputs], format="csr")
        return _gather_rows(stacked, propagate_indices(output, row_indices, self.evaluator))

    def _trace_increment(self, node: Apply) -> sp.csr_array:
        base, increment = node.inputs[:2]
        matrices = [self.patterns[base].matrix] if base in self.patterns else []
        if increment in self.patterns:
            base_indices = enumerate_elements(base, self.evaluator)
            target_indices = np.asarray(base_indices[evaluate_index(node, self.evaluator)])
            source_indices = broadcast_indices(increment, target_indices.shape, self.evaluator)
            rows = _gather_rows(self.patterns[increment].matrix, source_indices)
            matrices.append(_scatter_rows(rows, target_indices, base_indices.size))
        return _add_matrices(matrices)

    def _trace_matrix_product(self, output: Variable) -> sp.csr_array:
        left, right = output.owner.inputs
        shape = self.evaluator.infer_shape(output)
        matrices = []
        for operand, other, summed_axis in ((left, right, -1), (right, left, -2)):
            if operand not in self.patterns:
                continue
            if other in self.varying or output.ndim > 2:
                matrices.append(self._reduce_and_broadcast_rows(operand, summed_axis, output))
                continue
            # `other` is a data matrix, and its zeros remove dependencies.
            is_nonzero = self.evaluator.evaluate(other) != 0
            matrix = self.patterns[operand].matrix
            inner_length = self.evaluator.infer_shape(operand)[summed_axis]
            if np.count_nonzero(is_nonzero) * matrix.nnz / inner_length > _MAX_JACOBIAN_ENTRIES:
                raise _PatternTooDenseError
            design = sp.csr_array(is_nonzero, dtype=np.float32)
            if summed_axis == -1:
                jacobian = sp.kron(sp.eye_array(shape[0]), design.T, format="csr")
            else:
                jacobian = sp.kron(design, sp.eye_array(shape[1]), format="csr")
            matrices.append(sp.csr_array(jacobian @ matrix))
        return _add_matrices(matrices)

    def _broadcast_rows(self, variable: Variable, output: Variable) -> sp.csr_array:
        """Return the pattern matrix of ``variable`` broadcast to the shape of ``output``."""
        matrix = self.patterns[variable].matrix
        shape = self.evaluator.infer_shape(output)
        if matrix.shape[0] == math.prod(shape):
            return matrix
        return _gather_rows(matrix, broadcast_indices(variable, shape, self.evaluator))

    def _reduce_rows(self, variable: Variable, axis: Axis) -> sp.csr_array:
        """Return the pattern matrix of a reduction of ``variable`` over ``axis``."""
        shape = self.evaluator.infer_shape(variable)
        reduced_indices = enumerate_indices(get_reduced_shape(shape, axis))
        row_indices = np.broadcast_to(reduced_indices, shape)
        return _scatter_rows(self.patterns[variable].matrix, row_indices, reduced_indices.size)

    def _reduce_and_broadcast_rows(
        self, variable: Variable, axis: Axis, output: Variable
    ) -> sp.csr_array:
        """Return the matrix of an ``output`` that depends on all of ``variable`` along ``axis``."""
        reduced_shape = get_reduced_shape(self.evaluator.infer_shape(variable), axis)
        output_shape = self.evaluator.infer_shape(output)
        row_indices = np.broadcast_to(enumerate_indices(reduced_shape), output_shape)
        return _gather_rows(self._reduce_rows(variable, axis), row_indices)
