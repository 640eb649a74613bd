"""Constant folding: each subgraph that does not depend on the inputs is evaluated once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Constant, Variable, clone
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.scalar import ScalarType
from pytensor.tensor.type import DenseTensorType

from autorep.compilation.lru_cache import LRUCache
from autorep.graph.dynamic_shapes import mark_dynamic_shapes
from autorep.graph.evaluation import Evaluator, has_unknown_length
from autorep.graph.hashing import hash_graph_structure
from autorep.graph.indexing import get_moved_inputs
from autorep.graph.traversal import (
    Tensor,
    find_dependents,
    get_operands,
    has_float_dtype,
    is_shape,
    substitute_variables,
    traverse_postorder,
)

_MAX_INLINE_INDEX_SIZE = 8
# These rewrites also prevent overflow, but PyTensor applies them only after differentiation.
_LATE_STABILIZATIONS = (
    "local_div_exp_to_mul_exp",
    "local_exp_log_nan_switch",
    "local_mul_exp_to_exp_add",
    "local_mul_pow_to_pow_add",
)


class DataGraph(NamedTuple):
    """A private copy of a graph, with a placeholder for each array of data."""

    inputs: list[Tensor]
    data: dict[Tensor, np.ndarray]
    outputs: list[Tensor]


# Each value holds the leaves and the outputs of a stabilized graph.
_stabilized_graph_cache = LRUCache[tuple[list[Tensor], list[Tensor]]](max_size=32)


def fold_data(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    evaluator: Evaluator,
    *,
    keep_arithmetic: bool = False,
) -> DataGraph:
    """Evaluate each subgraph that does not depend on ``inputs``.

    With ``keep_arithmetic``, floating-point arithmetic on mutable data stays in the graph. PyMC
    stabilizes such expressions, for example ``log1p(-sigmoid(data))``, before it evaluates them.
    """
    retained: set[Variable] = set(inputs)
    mutable: set[Variable] = set()
    for variable in traverse_postorder(outputs):
        if retained.intersection(get_operands(variable)):
            retained.add(variable)
        elif mutable.intersection(get_operands(variable)):
            is_kept = keep_arithmetic and _is_float_arithmetic(variable)
            (retained if is_kept else mutable).add(variable)
        elif _is_mutable_leaf(variable):
            mutable.add(variable)
    # Only arrays can be passed by address.
    retained |= {variable for variable in mutable if isinstance(variable.type, ScalarType)}

    def get_retained_operands(variable: Variable) -> Sequence[Variable]:
        return get_operands(variable) if variable in retained else ()

    definitions = {variable: variable.type() for variable in inputs}
    data = {}
    for variable in traverse_postorder(outputs, get_retained_operands):
        if variable in retained:
            continue
        value = evaluator.evaluate(variable)
        if isinstance(variable.type, DenseTensorType) and (variable in mutable or _is_data(value)):
            definitions[variable] = variable.type()
            data[definitions[variable]] = value
        elif not isinstance(variable, Constant):
            definitions[variable] = variable.type.make_constant(value)
    new_inputs = [definitions[variable] for variable in inputs]
    return DataGraph(new_inputs, data, substitute_variables(outputs, definitions))


def has_data_arithmetic(graph: DataGraph) -> bool:
    """Return whether any floating-point operation in ``graph`` depends only on its data."""
    varying = find_dependents(graph.inputs, graph.outputs)
    return any(
        variable not in varying and variable.owner is not None and _is_float_arithmetic(variable)
        for variable in traverse_postorder(graph.outputs)
    )


def stabilize_graph(graph: DataGraph) -> DataGraph:
    """Apply PyTensor's stabilizing rewrites, whose patterns folding or vectorization would hide."""
    own_leaves = [*graph.inputs, *graph.data]

    def apply_rewrites() -> tuple[list[Tensor], list[Tensor]]:
        _, outputs = clone(own_leaves, graph.outputs, copy_inputs=False)
        outputs = rewrite_pregrad(outputs)
        late_rewrites = optdb["specialize"].query(RewriteDatabaseQuery(_LATE_STABILIZATIONS))
        outputs = rewrite_graph(outputs, include=(), custom_rewrite=late_rewrites)
        return own_leaves, mark_dynamic_shapes(list(outputs), graph.inputs)

    key = hash_graph_structure(own_leaves, graph.outputs, len(graph.inputs))
    # After a cache hit, `leaves` belong to an earlier graph with the same structure.
    leaves, outputs = _stabilized_graph_cache.get_or_create(key, apply_rewrites)
    input_count = len(graph.inputs)
    data = dict(zip(leaves[input_count:], graph.data.values(), strict=True))
    return DataGraph(leaves[:input_count], data, outputs)


def _is_mutable_leaf(variable: Variable) -> bool:
    if is_shape(variable):
        return has_unknown_length(variable.owner.inputs[0])
    return variable.owner is None and not isinstance(variable, Constant)


def _is_float_arithmetic(variable: Variable) -> bool:
    return has_float_dtype(variable) and not get_moved_inputs(variable.owner)


def _is_data(value: np.ndarray) -> bool:
    """Return whether the constant ``value`` is passed by address.

    A uniform array or a short integer array is inlined, because rewrites can use its values.
    """
    is_integer = np.asarray(value).dtype.kind in "iub"
    if np.size(value) <= (_MAX_INLINE_INDEX_SIZE if is_integer else 1):
        return False
    return bool((value != value.flat[0]).any())
