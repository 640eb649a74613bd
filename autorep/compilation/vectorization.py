"""Vectorization of a graph that was built in a Python loop.

Compilation time grows with the node count, and hundreds of scalar variables produce thousands of
nodes. All nodes that apply the same op to the same source batches form one *batch*, which is
computed as one flat vector. Each variable is represented by an array of *addresses*, each of which
encodes a batch index and an offset in the vector of that batch.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import ScalarFromTensor
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import All, Sum
from pytensor.tensor.type import DenseTensorType

from autorep.graph.dynamic_shapes import has_dynamic_shape
from autorep.graph.evaluation import Evaluator, has_unknown_length
from autorep.graph.indexing import (
    Axis,
    enumerate_elements,
    get_moved_inputs,
    get_reduced_shape,
    propagate_indices,
)
from autorep.graph.traversal import Tensor, get_op, get_operands, get_scalar_op, traverse_postorder

# Vectorization saves time from this node count, and from this mean count per distinct signature.
_MIN_NODE_COUNT = 100
_MIN_REPEAT_COUNT = 8
_MAX_ELEMWISE_ADD_TERMS = 8  # an addition with more terms becomes a reduction
_BATCH_STRIDE = 2**32  # address = batch_index * _BATCH_STRIDE + offset
_DATA_BATCH = 0
_INPUT_BATCH = 1

# Takes the values, the output index of each value, and the output size.
type _SegmentReduction = Callable[[Tensor, np.ndarray, int], Tensor]


def is_repetitive(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Return whether the graph has enough similar nodes for vectorization to save time."""
    signatures = _compute_signatures(inputs, outputs)
    distinct_count = len(set(signatures.values()))
    return len(signatures) >= max(_MIN_NODE_COUNT, _MIN_REPEAT_COUNT * distinct_count)


def vectorize_repeated_nodes(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], evaluator: Evaluator
) -> tuple[Tensor, Tensor] | None:
    """Return the input and the output of an equivalent graph, or None for an unsupported node.

    They are the flattened and concatenated ``inputs`` and ``outputs``.
    """
    varying = list(_compute_signatures(inputs, outputs))
    vectorizer = _Vectorizer(inputs, evaluator, set(varying))
    nodes = dict.fromkeys(variable.owner for variable in varying[len(inputs) :])
    if not all(map(vectorizer.add_node, nodes)):
        return None
    output_addresses = _concatenate_flat([vectorizer.get_addresses(output) for output in outputs])
    return vectorizer.input_vector, vectorizer.build_output(output_addresses)


def _compute_signatures(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> dict[Variable, int]:
    """Hash the op types that lead to each dependent of ``inputs``, in topological order."""
    signatures: dict[Variable, int] = dict.fromkeys(inputs, 0)
    for variable in traverse_postorder(outputs):
        operands = get_operands(variable)
        if variable not in signatures and any(operand in signatures for operand in operands):
            op_types = (type(get_op(variable)), type(get_scalar_op(variable)))
            signatures[variable] = hash((op_types, *map(signatures.get, operands)))
    return signatures


@dataclass
class _Batch:
    build_vector: Callable[..., Tensor]  # takes one vector for each operand
    operand_dtypes: Sequence[str] = ()
    # For each node in the batch, the addresses of each of its operands.
    operand_addresses: list[list[np.ndarray]] = field(default_factory=list)
    # For each node in a reduction, the output offset of each element of its operand.
    segment_indices: list[np.ndarray] = field(default_factory=list)
    size: int = 0


class _Vectorizer:
    """Assigns nodes to batches in topological order, and then builds the graph of the batches."""

    def __init__(
        self, inputs: Sequence[Tensor], evaluator: Evaluator, varying: set[Variable]
    ) -> None:
        self.evaluator = evaluator
        self.varying = varying
        self.data_arrays: list[np.ndarray] = [np.zeros(0)]
        self.batches = [
            _Batch(lambda: pt.constant(_concatenate_flat(self.data_arrays))),  # _DATA_BATCH
            _Batch(lambda: self.input_vector),  # _INPUT_BATCH
        ]
        self.batch_indices: dict[Hashable, int] = {}
        self.addresses: dict[Variable, np.ndarray] = {}
        for variable in inputs:
            self._allocate_addresses(variable, _INPUT_BATCH)
        self.input_vector = pt.tensor(dtype="float64", shape=(self.batches[_INPUT_BATCH].size,))

    def get_addresses(self, variable: Variable) -> np.ndarray:
        """Return the addresses of ``variable``. One that has none yet is added to the data."""
        if variable not in self.addresses:
            self.data_arrays.append(np.asarray(self.evaluator.evaluate(variable), float))
            self._allocate_addresses(variable, _DATA_BATCH)
        return self.addresses[variable]

    def add_node(self, node: Apply) -> bool:
        """Assign addresses to the output of ``node``. Return False if it cannot have fixed ones."""
        op = node.op
        output = node.outputs[0]
        if len(node.outputs) > 1 or not isinstance(output.type, DenseTensorType | ps.ScalarType):
            return False
        moved_inputs = get_moved_inputs(node)
        if isinstance(op, CheckAndRaise):
            self._add_check(node)
        elif isinstance(op, ScalarFromTensor):
            self.addresses[output] = self.get_addresses(node.inputs[0])
        elif moved_inputs and self.varying.isdisjoint(node.inputs[len(moved_inputs) :]):
            input_addresses = {variable: self.get_addresses(variable) for variable in moved_inputs}
            self.addresses[output] = propagate_indices(output, input_addresses, self.evaluator)
        elif isinstance(op, Sum | All):
            reduction = _sum_segments if isinstance(op, Sum) else _test_segments_nonzero
            self._add_reduction(output, self.get_addresses(node.inputs[0]), op.axis, reduction)
        elif isinstance(op, Elemwise):
            operands = list(np.broadcast_arrays(*map(self.get_addresses, node.inputs)))
            if isinstance(op.scalar_op, ps.Add) and len(operands) > _MAX_ELEMWISE_ADD_TERMS:
                self._add_reduction(output, np.stack(operands), 0, _sum_segments)
            else:
                self._add_to_batch(output, op, operands, _Batch(op, _get_dtypes(node.inputs)))
        else:
            return self._add_unbatched_node(node)
        return True

    def build_output(self, output_addresses: np.ndarray) -> Tensor:
        """Build the vector of each batch, and return the elements at ``output_addresses``."""
        vectors: list[Tensor] = []
        for batch in self.batches:  # each batch reads only from earlier ones
            operand_addresses = map(_concatenate_flat, zip(*batch.operand_addresses, strict=True))
            operands = [
                self._gather_elements(vectors, addresses, dtype)
                for addresses, dtype in zip(operand_addresses, batch.operand_dtypes, strict=True)
            ]
            vectors.append(batch.build_vector(*operands))
        return self._gather_elements(vectors, output_addresses, "float64")

    def _allocate_addresses(self, variable: Variable, batch_index: int) -> None:
        batch = self.batches[batch_index]
        offsets = batch.size + enumerate_elements(variable, self.evaluator)
        self.addresses[variable] = batch_index * _BATCH_STRIDE + offsets
        batch.size += offsets.size

    def _add_to_batch(
        self, output: Tensor, op_key: Hashable, operands: list[np.ndarray], new_batch: _Batch
    ) -> _Batch:
        """Add ``output`` to the batch with the same op, sources and dtypes, or to ``new_batch``."""
        sources = tuple(np.unique(addresses // _BATCH_STRIDE).tobytes() for addresses in operands)
        key = (op_key, sources, *new_batch.operand_dtypes)
        batch_index = self.batch_indices.setdefault(key, len(self.batches))
        if batch_index == len(self.batches):
            self.batches.append(new_batch)
        self.batches[batch_index].operand_addresses.append(operands)
        self._allocate_addresses(output, batch_index)
        return self.batches[batch_index]

    def _add_check(self, node: Apply) -> None:
        operands = [self.get_addresses(variable) for variable in node.inputs]
        if getattr(node.op, "can_be_replaced_by_ninf", False):
            operands = list(np.broadcast_arrays(*operands))
            check = _check_each_element
        else:  # a failed check raises, which fails the whole evaluation
            check = _check_all_elements
        new_batch = _Batch(partial(check, node.op), _get_dtypes(node.inputs))
        self._add_to_batch(node.outputs[0], node.op, operands, new_batch)

    def _add_reduction(
        self, output: Tensor, operand: np.ndarray, axis: Axis, reduction: _SegmentReduction
    ) -> None:
        def build_vector(values: Tensor) -> Tensor:
            return reduction(values, _concatenate_flat(batch.segment_indices), batch.size)

        batch = self._add_to_batch(output, reduction, [operand], _Batch(build_vector, ["float64"]))
        offsets = self.addresses[output] % _BATCH_STRIDE
        offsets = offsets.reshape(get_reduced_shape(operand.shape, axis))
        batch.segment_indices.append(np.broadcast_to(offsets, operand.shape))

    def _add_unbatched_node(self, node: Apply) -> bool:
        """Add ``node`` as a batch of its own, which restores the shapes of its inputs."""
        (output,) = node.outputs
        inputs = [variable for variable in node.inputs if variable in self.varying]
        if not all(isinstance(variable.type, DenseTensorType) for variable in [output, *inputs]):
            return False
        if has_unknown_length(output) and has_dynamic_shape(output, self.varying):
            return False

        def build_vector(*vectors: Tensor) -> Tensor:
            reshaped = {
                variable: vector.reshape(self.evaluator.infer_shape(variable))
                for variable, vector in zip(inputs, vectors, strict=True)
            }
            new_inputs = [reshaped.get(variable, variable) for variable in node.inputs]
            (new_output,) = node.clone_with_new_inputs(new_inputs).outputs
            return new_output.reshape((self.evaluator.infer_size(output),))

        operands = [self.get_addresses(variable) for variable in inputs]
        self._add_to_batch(output, node, operands, _Batch(build_vector, _get_dtypes(inputs)))
        return True

    def _gather_elements(self, vectors: list[Tensor], addresses: np.ndarray, dtype: str) -> Tensor:
        batch_indices, offsets = np.divmod(addresses, _BATCH_STRIDE)
        if (batch_indices == _DATA_BATCH).all():
            return pt.constant(vectors[_DATA_BATCH].data[offsets].astype(dtype))
        sources, source_indices = np.unique(batch_indices, return_inverse=True)
        starts = np.cumsum([0, *(self.batches[source].size for source in sources)])
        values = pt.concatenate([vectors[source].astype(dtype) for source in sources])
        indices = starts[source_indices] + offsets
        # An identity index would hide patterns such as log(sigmoid(x)) from PyTensor's rewrites.
        return values if np.array_equal(indices, np.arange(starts[-1])) else values[indices]


def _get_dtypes(variables: Sequence[Variable]) -> list[str]:
    return [getattr(variable, "dtype", "") for variable in variables]


def _concatenate_flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays, axis=None)


def _check_all_elements(op: CheckAndRaise, values: Tensor, *conditions: Tensor) -> Tensor:
    return op(values, *(condition.all() for condition in conditions))


def _check_each_element(op: CheckAndRaise, values: Tensor, *conditions: Tensor) -> Tensor:
    """Set only the failing elements to -inf, since each may be one term of a logsumexp."""
    is_valid = reduce(pt.and_, (pt.neq(condition, 0) for condition in conditions))
    return pt.switch(is_valid, values, _check_all_elements(op, values, is_valid))


def _sum_segments(values: Tensor, segment_indices: np.ndarray, size: int) -> Tensor:
    if np.array_equal(segment_indices, np.arange(size)):
        return values
    return pt.zeros(size, "float64")[segment_indices].inc(values)


def _test_segments_nonzero(values: Tensor, segment_indices: np.ndarray, size: int) -> Tensor:
    """Return, for each segment, whether all of its values are nonzero."""
    zero_counts = _sum_segments(pt.eq(values, 0).astype("float64"), segment_indices, size)
    return pt.eq(zero_counts, 0)
