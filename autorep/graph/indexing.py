"""Propagation of element indices through ops that move elements without changing their values."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector, Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import Repeat
from pytensor.tensor.math import Dot
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    indices_from_subtensor,
)

from autorep.graph.evaluation import Evaluator, perform_node
from autorep.graph.model_graph import ModelGraph
from autorep.graph.traversal import get_operands, traverse_postorder

type Axis = int | tuple[int, ...] | None  # the `axis` argument of a reduction

NO_INDEX = -1  # marks an element that does not come from a tracked input

_READ_OPS = (Subtensor, AdvancedSubtensor)
_WRITE_OPS = (IncSubtensor, AdvancedIncSubtensor)
_LAYOUT_OPS = (DimShuffle, Reshape, JoinDims, SplitDims, Alloc, Split, Repeat, ExtractDiag)


def enumerate_indices(shape: tuple[int, ...]) -> np.ndarray:
    """Return an array of ``shape`` in which each element is its own flat index."""
    return np.arange(math.prod(shape)).reshape(shape)


def enumerate_elements(variable: Variable, evaluator: Evaluator) -> np.ndarray:
    """Return the flat index of each element of ``variable``."""
    return enumerate_indices(evaluator.infer_shape(variable))


def broadcast_indices(
    variable: Variable, shape: tuple[int, ...], evaluator: Evaluator
) -> np.ndarray:
    """Return the flat index in ``variable`` of each element of its broadcast to ``shape``."""
    return np.broadcast_to(enumerate_elements(variable, evaluator), shape)


def get_reduced_shape(shape: tuple[int, ...], axis: Axis) -> tuple[int, ...]:
    """Return the shape of a reduction over ``axis`` with ``keepdims=True``."""
    if axis is None or not shape:
        return (1,) * len(shape)
    axes = normalize_axis_tuple(axis, len(shape))
    return tuple(1 if index in axes else length for index, length in enumerate(shape))


def is_identity_op(op: Op | None) -> bool:
    """Return whether ``op`` returns its first input unchanged."""
    return isinstance(op, TypeCastingOp | SpecifyShape | CheckAndRaise)


def is_matrix_product(op: Op | None) -> bool:
    return isinstance(op.core_op if isinstance(op, Blockwise) else op, Dot)


def is_increment_op(op: Op) -> bool:
    return isinstance(op, _WRITE_OPS) and not op.set_instead_of_inc


def get_moved_inputs(node: Apply) -> list[Variable]:
    """Return the inputs whose elements ``node`` copies to its output. Other ops have none."""
    if is_identity_op(node.op) or isinstance(node.op, _READ_OPS + _LAYOUT_OPS):
        return node.inputs[:1]
    if isinstance(node.op, _WRITE_OPS) and not is_increment_op(node.op):
        return node.inputs[:2]
    if isinstance(node.op, Join | MakeVector):
        return node.inputs
    return []


def evaluate_index(node: Apply, evaluator: Evaluator) -> tuple:
    """Return the NumPy index of a node that reads or writes a subtensor."""
    values = [evaluator.evaluate(variable) for variable in _get_index_inputs(node)]
    return indices_from_subtensor(values, node.op.idx_list)


def propagate_indices(
    output: Variable, input_indices: Mapping[Variable, np.ndarray], evaluator: Evaluator
) -> np.ndarray:
    """Apply the op of ``output`` to ``input_indices`` in place of its moved inputs.

    An element of a moved input that is not in ``input_indices`` becomes `NO_INDEX`.
    """
    node = output.owner
    moved_indices = [
        input_indices[variable]
        if variable in input_indices
        else np.full(evaluator.infer_shape(variable), NO_INDEX)
        for variable in get_moved_inputs(node)
    ]
    if is_identity_op(node.op):
        return moved_indices[0]
    if isinstance(node.op, MakeVector):
        return np.array(moved_indices)
    if isinstance(node.op, Alloc):
        return np.broadcast_to(moved_indices[0], evaluator.infer_shape(output))
    values = [np.asarray(indices, float) for indices in moved_indices]
    values += map(evaluator.evaluate, node.inputs[len(moved_indices) :])
    return np.asarray(perform_node(node, values)[output.index]).astype(np.int64)


def check_indices(graph: ModelGraph) -> None:
    """Raise ValueError for an index out of bounds or a shape mismatch.

    Compiled code does not check either.
    """
    log_priors = {variable.name: variable.log_prior for variable in graph.free_variables}
    varying: set[Variable] = set(graph.by_symbol)
    checked: set[Variable] = set()

    def get_unchecked_operands(variable: Variable) -> Sequence[Variable]:
        return () if variable in checked else get_operands(variable)

    for name, expression in (log_priors | graph.likelihoods | graph.deterministics).items():
        for variable in traverse_postorder([expression], get_unchecked_operands):
            if variable in checked or variable.owner is None:
                continue
            checked.add(variable)
            if varying.intersection(get_operands(variable)):
                varying.add(variable)
            try:
                _check_variable(variable, varying, graph.evaluator)
            except (IndexError, ValueError) as error:
                parents = sorted(parent.name for parent in graph.find_parents(variable))
                context = f", where it uses {', '.join(map(repr, parents))}" if parents else ""
                raise ValueError(f"The data do not fit {name!r}{context}: {error}") from None


def _check_variable(variable: Variable, varying: set[Variable], evaluator: Evaluator) -> None:
    """Let NumPy raise for an invalid shape, or an invalid index that is not in ``varying``."""
    node = variable.owner
    if isinstance(node.op, _READ_OPS + _WRITE_OPS) and varying.isdisjoint(_get_index_inputs(node)):
        placeholder = np.broadcast_to(False, evaluator.infer_shape(node.inputs[0]))
        placeholder[evaluate_index(node, evaluator)]
    evaluator.infer_shape(variable)


def _get_index_inputs(node: Apply) -> list[Variable]:
    return node.inputs[2 if isinstance(node.op, _WRITE_OPS) else 1 :]
