"""Graph hashes that are equal in every process."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import GradClip, GradScale
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.type import Type
from pytensor.scalar import ScalarOp
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise

from autorep.graph.traversal import get_inputs, traverse_postorder

_KNOWN_PACKAGES = ("pytensor.", "pymc.", "autorep.")
_PRIMITIVE_TYPES = (str, bytes, bool, int, float, slice, type, np.dtype, np.generic, type(None))


class _UnknownObjectError(Exception):
    """The attributes of an object in the graph may not determine its behavior."""


def hash_graph(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    describe_object: Callable[[Any], object],
    get_leaf_value: Callable[[Variable], object],
) -> str:
    """Return a digest of the graph from ``inputs`` to ``outputs``.

    The digest always covers the topology, and never variable names. The callbacks select what
    else it covers. ``get_leaf_value`` returns the content of a leaf that is not in ``inputs``.
    ``describe_object`` converts that content, and each op and type, to an object whose ``repr`` is
    equal in every process.
    """
    indices = {variable: index for index, variable in enumerate(inputs)}
    records: list[object] = [describe_object(variable.type) for variable in inputs]
    for variable in traverse_postorder(outputs, get_inputs):
        if variable in indices:
            continue
        indices[variable] = len(indices)
        source: object
        if node := variable.owner:
            input_indices = [indices[operand] for operand in node.inputs]
            source = (describe_object(node.op), variable.index, input_indices)
        else:
            source = describe_object(get_leaf_value(variable))
        records.append((describe_object(variable.type), source))
    return _hash_repr([records, [indices[output] for output in outputs]])


def hash_graph_structure(
    inputs: Sequence[Variable], outputs: Sequence[Variable], *settings: object
) -> str | None:
    """Return a key for code that is generated from the graph: its ops, constants and ``settings``.

    Return None if the graph has an object with unknown behavior, such as a user-defined op. Its
    state can change between two calls, so its code must not be reused.
    """
    try:
        return _hash_repr((_hash_structure(inputs, outputs), settings))
    except _UnknownObjectError:
        return None


def get_props(item: Op | Type) -> list[object]:
    """Return the attribute values by which PyTensor compares two ops or types."""
    return [getattr(item, name) for name in getattr(item, "__props__", ())]


def _hash_repr(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()


def _hash_structure(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> str:
    return hash_graph(inputs, outputs, _describe_known_object, _get_constant_value)


def _get_constant_value(leaf: Variable) -> object:
    if not isinstance(leaf, Constant):
        raise _UnknownObjectError
    return leaf.data


def _describe_known_object(item: Any) -> object:
    if isinstance(item, _PRIMITIVE_TYPES):
        return repr(item)
    if isinstance(item, np.ndarray) and item.dtype != object:
        return (item.dtype.str, item.shape, hashlib.sha256(item.tobytes()).hexdigest())
    if sp.issparse(item):
        entries = item.tocoo()
        return (item.format, item.shape, _describe_known_object([*entries.coords, entries.data]))
    if isinstance(item, tuple | list):
        return [_describe_known_object(element) for element in item]
    if isinstance(item, Mapping | frozenset | set):
        elements = item.items() if isinstance(item, Mapping) else item
        return sorted(repr(_describe_known_object(element)) for element in elements)
    item_type = type(item)
    is_local_class = "<" in item_type.__qualname__
    if is_local_class or not item_type.__module__.startswith(_KNOWN_PACKAGES):
        raise _UnknownObjectError
    return (item_type.__module__, item_type.__qualname__, _describe_known_object(_get_state(item)))


def _get_state(item: Any) -> object:
    """Return the values that determine the behavior of ``item``, given its class."""
    if isinstance(item, Scan):
        inner_digest = _hash_structure(item.inner_inputs, item.inner_outputs)
        return (item.info, item.truncate_gradient, inner_digest)
    if isinstance(item, OpFromGraph):
        has_user_gradient = type(item) is OpFromGraph and item.pullback_overrides is not None
        if not has_user_gradient:
            return _hash_structure(item.inner_inputs, item.inner_outputs)
    if isinstance(item, HasInnerGraph):
        raise _UnknownObjectError
    if dataclasses.is_dataclass(item):
        return [getattr(item, field.name) for field in dataclasses.fields(item)]
    if isinstance(item, Elemwise):
        return item.scalar_op
    if isinstance(item, Blockwise):
        return (item.core_op, item.signature)
    if isinstance(item, ScalarOp | GradClip | GradScale):  # `__props__` omits their parameters
        attributes = {
            name: value for name, value in vars(item).items() if isinstance(value, _PRIMITIVE_TYPES)
        }
        return (get_props(item), attributes)
    if isinstance(item, Op | Type) and (hasattr(item, "__props__") or not vars(item)):
        return get_props(item)
    raise _UnknownObjectError
