"""Evaluation of values and shapes with NumPy, without compilation."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.shape import Shape_i

from autorep.graph.traversal import (
    Tensor,
    get_inputs,
    get_op,
    get_operands,
    get_scalar_op,
    is_shape,
    traverse_postorder,
)

# The limit of PyTensor's Python implementation of Elemwise.
_MAX_ELEMWISE_OPERANDS = 30
# The exceptions that a graph raises at a point outside its domain.
UNDEFINED_ERRORS = (ValueError, AssertionError, IndexError, ArithmeticError)


def perform_node(node: Apply, input_values: Sequence[Any]) -> list[Any]:
    """Return the output values of ``node``, computed by its Python implementation."""
    if isinstance(node.op, CAReduce) and node.inputs[0].ndim == 0:  # NumPy rejects its axis
        return [np.asarray(input_values[0], node.outputs[0].dtype)]
    scalar_op = get_scalar_op(node.outputs[0])
    if len(input_values) > _MAX_ELEMWISE_OPERANDS and isinstance(scalar_op, ps.Add | ps.Mul):
        ufunc = np.add if isinstance(scalar_op, ps.Add) else np.multiply
        return [np.asarray(reduce(ufunc, input_values), node.outputs[0].dtype)]
    # A thunk sets unpicklable attributes on its node, which may belong to the user's model.
    node = Apply(
        node.op,
        [variable.type() for variable in node.inputs],
        [variable.type() for variable in node.outputs],
    )
    storage_map = {
        variable: [value] for variable, value in zip(node.inputs, input_values, strict=True)
    }
    storage_map |= {output: [None] for output in node.outputs}
    compute_map = {variable: [variable in node.inputs] for variable in storage_map}
    with np.errstate(all="ignore"):
        node.op.make_thunk(node, storage_map, compute_map, [], impl="py")()
    return [storage_map[output][0] for output in node.outputs]


def has_unknown_length(variable: Variable) -> bool:
    """Return whether the static shape of ``variable`` lacks the length of an axis."""
    return None in getattr(variable.type, "shape", ())


def infer_symbolic_shape(
    variable: Variable, input_shapes: Sequence[Sequence[Tensor]]
) -> list[Tensor] | None:
    """Return the shape that the op of ``variable`` infers, or None if it cannot infer one."""
    node = variable.owner
    shapes = [
        tuple(shape) if hasattr(operand.type, "shape") else None
        for operand, shape in zip(node.inputs, input_shapes, strict=True)
    ]
    try:
        lengths = node.op.infer_shape(node, shapes)[variable.index]
    except AttributeError, NotImplementedError, ShapeError:
        return None
    return [pt.as_tensor(length) for length in lengths]


class Evaluator:
    """Evaluates variables and memoizes the results, so a shared variable is read only once.

    ``values`` and ``shapes`` hold the known results. ``definitions`` maps a symbol to the
    expression that computes it.
    """

    def __init__(
        self,
        values: Mapping[Variable, Any] | None = None,
        definitions: Mapping[Variable, Variable] | None = None,
        shapes: Mapping[Variable, tuple[int, ...]] | None = None,
    ) -> None:
        self.values = dict(values or {})
        self.definitions = dict(definitions or {})
        self.shapes = dict(shapes or {})

    def evaluate(self, variable: Variable) -> Any:
        """Return the value of ``variable``, which need not be a tensor."""
        for ancestor in traverse_postorder([variable], self._get_value_dependencies):
            if ancestor not in self.values:
                self._compute_value(ancestor)
        return self.values[variable]

    def infer_shape(self, variable: Variable) -> tuple[int, ...]:
        """Return the shape of ``variable``. Values are computed only where inference needs them."""
        for ancestor in traverse_postorder([variable], self._get_shape_dependencies):
            if ancestor not in self.shapes:
                self.shapes[ancestor] = tuple(map(int, self._compute_shape(ancestor)))
        return self.shapes[variable]

    def infer_size(self, variable: Variable) -> int:
        return math.prod(self.infer_shape(variable))

    def _get_value_dependencies(self, variable: Variable) -> Sequence[Variable]:
        if variable in self.values:
            return ()
        if variable in self.definitions:
            return [self.definitions[variable]]
        return get_operands(variable)

    def _get_shape_dependencies(self, variable: Variable) -> Sequence[Variable]:
        if variable in self.shapes or variable in self.values or not has_unknown_length(variable):
            return ()
        return get_inputs(variable)

    def _compute_value(self, variable: Variable) -> None:
        """Add ``variable`` to ``values``, which must already hold its dependencies."""
        node = variable.owner
        if variable in self.definitions:
            self.values[variable] = self.values[self.definitions[variable]]
        elif isinstance(variable, Constant):
            self.values[variable] = variable.data
        elif isinstance(variable, SharedVariable):
            self.values[variable] = variable.get_value()
        elif is_shape(variable):
            shape = np.array(self.infer_shape(node.inputs[0]), dtype=np.int64)
            is_length = isinstance(node.op, Shape_i)
            self.values[variable] = np.asarray(shape[node.op.i]) if is_length else shape
        elif node is None:
            raise ValueError(f"The model uses {variable}, an input that has no value.")
        else:
            output_values = perform_node(node, [self.values[operand] for operand in node.inputs])
            self.values.update(zip(node.outputs, output_values, strict=True))

    def _compute_shape(self, variable: Variable) -> Sequence[int]:
        if not has_unknown_length(variable):
            return getattr(variable.type, "shape", ())
        if variable.owner is None or variable in self.values:
            return self.evaluate(variable).shape
        op = get_op(variable)
        input_shapes = [self.shapes[operand] for operand in variable.owner.inputs]
        if isinstance(op, Elemwise):
            return np.broadcast_shapes(*input_shapes)
        if isinstance(op, DimShuffle):
            return [1 if axis == "x" else input_shapes[0][axis] for axis in op.new_order]
        symbolic_shape = infer_symbolic_shape(
            variable,
            [[pt.constant(length, dtype="int64") for length in shape] for shape in input_shapes],
        )
        if symbolic_shape is None:
            return self.evaluate(variable).shape
        return [self.evaluate(length) for length in symbolic_shape]
