"""Pattern matching of manually non-centered effects, such as ``mu + tau * z``.

A match only selects coordinates. The model's own graph still computes the effect from its raw
variable ``z``, and each factor has a positive diagonal by construction. An incorrect match can
therefore reduce efficiency, but cannot change the posterior.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.scan.op import Scan
from pytensor.tensor.extra_ops import CumOp

from autorep.effects.algebra import extract_coefficient
from autorep.effects.linear_paths import (
    ANY_INDEX,
    Alias,
    ClientIndex,
    LinearPath,
    LinearPathTracer,
)
from autorep.effects.scale_factors import (
    BandedFactor,
    CholeskyFactor,
    DiagonalFactor,
    ScaleFactor,
    compose_factors,
)
from autorep.graph.evaluation import UNDEFINED_ERRORS
from autorep.graph.indexing import NO_INDEX, enumerate_indices, is_matrix_product
from autorep.graph.model_graph import FreeVariable
from autorep.graph.traversal import Tensor, substitute_variables, traverse_postorder

# Added to each scale, since a multiplier such as a spectral density may underflow to 0.
_MIN_SCALE = 1e-60
# The lower limit of a Cholesky diagonal entry, relative to the norm of its row. A smaller entry
# would be lost to rounding.
_MIN_RELATIVE_SCALE = 1e-5
# The largest fraction of z that a path may use without passing through the mixing op. The first
# state of a series is often used separately too.
_MAX_BYPASS_FRACTION = 0.5
# The range of the unconstrained values at which a matrix is tested for being a Cholesky factor.
_TEST_POINT_RANGE = (0.1, 0.6)


@dataclass(frozen=True, eq=False)
class NoncenteredMatch:
    """The model uses the variable ``z`` as ``offset + scale(z + raw_offset)``.

    ``scale`` is None if there is no match.
    """

    scale: ScaleFactor | None = None
    offset: Tensor | None = None
    raw_offset: Tensor | int = 0
    other_terms: tuple[Tensor, ...] = ()  # added or subtracted, apart from `offset`
    aliases: tuple[Alias, ...] = ()  # in order of preference
    skip_reason: str | None = None  # why the multipliers of z do not form a scale


class _MixingMatch(NamedTuple):
    """One op that mixes all elements of ``z``: a cumulative sum, a scan or a Cholesky product."""

    factor: ScaleFactor
    input_paths: list[LinearPath]
    output_indices: np.ndarray  # the flat index in z of each element of the op's output


class NoncenteredMatcher:
    """Finds the scale and offset that the model applies to the free variable ``z``."""

    def __init__(self, client_index: ClientIndex, z: FreeVariable) -> None:
        self.graph = client_index.graph
        self.z = z
        self.tracer = LinearPathTracer(client_index, z)

    def find_match(self, *, allow_scaling: bool, allow_mixing: bool) -> NoncenteredMatch:
        """Match multipliers if ``allow_scaling``, and one mixing op if ``allow_mixing``."""
        start = LinearPath(self.z.symbol, enumerate_indices(self.z.shape), allow_scaling)
        paths = self.tracer.trace_paths(start)
        raw_offset = paths[0].raw_offset if paths else 0
        node = self._find_common_end_node(paths) if allow_mixing and paths else None
        mixing = None if node is None else self._match_mixing_op(node, paths)
        scale: ScaleFactor | None
        if node is None or mixing is None:
            scale = self._build_diagonal_scale(paths)
        else:
            scale = mixing.factor
            if inner_scale := self._build_diagonal_scale(mixing.input_paths):
                scale = compose_factors(scale, inner_scale)
            accepts_multipliers = all(path.accepts_multipliers for path in mixing.input_paths)
            start = LinearPath(node.outputs[0], mixing.output_indices, accepts_multipliers)
            paths = self.tracer.trace_paths(start)
            scale = compose_factors(self._build_diagonal_scale(paths), scale)
        if scale is None:
            return NoncenteredMatch(skip_reason=self._get_skip_reason(paths))
        if not paths:
            return NoncenteredMatch(scale)
        path = paths[0]
        return NoncenteredMatch(scale, path.offset, raw_offset, path.other_terms, path.aliases)

    def _get_skip_reason(self, paths: list[LinearPath]) -> str | None:
        if any(path.multipliers for path in paths):
            return "it is used with different scales; give each use its own variable"
        if self.tracer.element_count > 1 and any(path.has_signed_multiplier for path in paths):
            return (
                "its multiplier can be zero or negative, so it is not a scale; give the "
                "multiplier a positive prior if that is what you mean"
            )
        return None

    def _build_diagonal_scale(self, paths: list[LinearPath]) -> DiagonalFactor | None:
        """Return the product of the multipliers that are common to all uses of each element."""
        element_count = self.tracer.element_count
        factors = []
        for multiplier, exponent in dict.fromkeys(key for p in paths for key in p.multipliers):
            common_indices = np.full(element_count, ANY_INDEX)
            for path in paths:
                used = np.unique(path.used_indices)
                no_indices = np.full(element_count, NO_INDEX)
                indices = path.multipliers.get((multiplier, exponent), no_indices)[used]
                is_common = (common_indices[used] == ANY_INDEX) | (common_indices[used] == indices)
                common_indices[used] = np.where(is_common, indices, NO_INDEX)
            if (common_indices >= 0).any():
                factor = multiplier if exponent == 1 else 1 / multiplier
                factors.append(self.tracer.gather_elements(factor, common_indices))
        if not factors:
            return None
        return DiagonalFactor(abs(pt.mul(*factors).astype("float64")) + _MIN_SCALE)

    def _find_common_end_node(self, paths: list[LinearPath]) -> Apply | None:
        """Return the node at which all paths end, ignoring paths that use few elements of z."""
        node = max(paths, key=lambda path: path.used_indices.size).end_node
        max_bypass_size = _MAX_BYPASS_FRACTION * self.tracer.element_count
        is_bypassed = any(
            path.end_node is not node and np.unique(path.used_indices).size > max_bypass_size
            for path in paths
        )
        return None if is_bypassed else node

    def _match_mixing_op(self, node: Apply, paths: list[LinearPath]) -> _MixingMatch | None:
        paths = [path for path in paths if path.end_node is node]
        input_indices = {path.variable: path.element_indices for path in paths}
        for path in paths:
            indices = np.maximum(input_indices[path.variable], path.element_indices)
            input_indices[path.variable] = indices
        if isinstance(node.op, Scan):
            return self._match_recurrence(node, paths, input_indices)
        if len(input_indices) > 1:
            return None
        ((operand, indices),) = input_indices.items()
        factor: ScaleFactor | None = None
        if isinstance(node.op, CumOp) and node.op.mode == "add":
            axis = self._find_source_axis(indices, node.op.axis)
            factor = None if axis is None else self._create_banded_factor(axis)
        elif is_matrix_product(node.op):
            factor = self._match_cholesky_product(node, operand, indices)
        return None if factor is None else _MixingMatch(factor, paths, indices)

    def _match_cholesky_product(
        self, node: Apply, operand: Tensor, indices: np.ndarray
    ) -> CholeskyFactor | None:
        """Match ``L @ operand`` or ``operand @ L.T`` for a Cholesky factor ``L``."""
        if operand.ndim != 2 or not self.tracer.is_permutation(indices):
            return None
        is_right_operand = operand is node.inputs[1]
        lower = node.inputs[0] if is_right_operand else node.inputs[1].T
        axis = self._find_source_axis(indices, 0 if is_right_operand else 1)
        if axis is None or not self._is_cholesky_factor(lower):
            return None
        return CholeskyFactor(_make_diagonal_positive(lower), axis, len(self.z.shape))

    def _match_recurrence(
        self, node: Apply, paths: list[LinearPath], input_indices: dict[Tensor, np.ndarray]
    ) -> _MixingMatch | None:
        """Match a scan of the form ``state = lag * state + gain * innovation``."""
        states = node.op.outer_sitsot(node.inputs)
        sequences = [x for x in node.op.outer_seqs(node.inputs) if x in input_indices]
        if not len(node.outputs) == len(states) == len(sequences) == 1 or node.op.info.as_while:
            return None
        (state,) = states
        (innovations,) = sequences
        coefficients = _extract_step_coefficients(node, innovations)
        if coefficients is None:
            return None
        lag, gain = coefficients
        no_indices = np.full(self.graph.evaluator.infer_shape(state), NO_INDEX)
        indices = np.array(input_indices.get(state, no_indices))
        if indices[1:].shape != input_indices[innovations].shape:
            return None
        indices[1:] = input_indices[innovations]
        axis = self._find_source_axis(indices, 0)
        if axis is None:
            return None
        factor = self._create_banded_factor(axis, self.tracer.align_tensor(lag, indices))
        paths = [
            self.tracer.add_multiplier(path, gain, 1) if path.variable is innovations else path
            for path in paths
        ]
        return _MixingMatch(factor, paths, indices)

    def _create_banded_factor(self, axis: int, *lags: Tensor) -> BandedFactor:
        return BandedFactor(pt.ones((1,) * len(self.z.shape)), axis, lags)

    def _find_source_axis(self, indices: np.ndarray, axis: int) -> int | None:
        """Return the axis of z that lies, complete and in order, along ``axis`` of ``indices``."""
        rows = np.moveaxis(indices, axis, 0).reshape(indices.shape[axis], -1)
        rows = rows[(rows >= 0).any(axis=1)]
        if len(rows) > 1 and self.tracer.is_permutation(rows):
            for source_axis, length in enumerate(self.z.shape):
                stride = math.prod(self.z.shape[source_axis + 1 :])
                if length == len(rows) and (np.diff(rows, axis=0) == stride).all():
                    return source_axis
        return None

    def _is_cholesky_factor(self, matrix: Tensor) -> bool:
        """Test ``matrix`` at two points. An incorrect result affects only efficiency."""
        row_count, column_count = self.graph.evaluator.infer_shape(matrix)
        parents = self.graph.find_parents(matrix)
        has_discrete_parent = any(parent.is_discrete for parent in parents)
        if row_count != column_count or not parents or has_discrete_parent:
            return False
        rng = np.random.default_rng(0)
        point = [
            rng.uniform(*_TEST_POINT_RANGE, size=variable.value_shape)
            for variable in self.graph.free_variables
        ]
        try:
            values = [
                self.graph.create_evaluator(sign * value for value in point).evaluate(matrix)
                for sign in (1, -1)
            ]
        except UNDEFINED_ERRORS:
            return False
        return all(not np.triu(value, 1).any() and (np.diag(value) > 0).all() for value in values)


def _extract_step_coefficients(node: Apply, innovations: Tensor) -> list[Tensor] | None:
    """Return the coefficients of the state and of ``innovations`` in the step of a scan.

    Return None unless the step is linear in both, with coefficients that are constant over time.
    """
    op = node.op
    step = op.fgraph.unfreeze()  # the nodes of a frozen graph cannot be cloned with new inputs
    state = op.inner_sitsot(step.inputs)[0]
    innovation = op.inner_seqs(step.inputs)[op.outer_seqs(node.inputs).index(innovations)]
    coefficients = [extract_coefficient(step.outputs[0], x) for x in (state, innovation)]
    non_sequences = op.inner_non_seqs(step.inputs)
    time_varying = set(step.inputs) - set(non_sequences)
    if None in coefficients or time_varying.intersection(traverse_postorder(coefficients)):
        return None
    outer_inputs = dict(zip(non_sequences, op.outer_non_seqs(node.inputs), strict=True))
    return substitute_variables(coefficients, outer_inputs)


def _make_diagonal_positive(lower: Tensor) -> Tensor:
    """Replace the diagonal by its absolute value, with a lower limit relative to each row."""
    identity = pt.eye(lower.shape[0])
    weights = identity + _MIN_RELATIVE_SCALE**2
    diagonal = pt.sqrt((weights * lower**2).sum(axis=1, keepdims=True) + _MIN_SCALE**2)
    return pt.switch(identity, diagonal, lower)
