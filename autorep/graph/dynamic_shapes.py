"""Detection of shapes that depend on parameter values, such as that of ``theta[theta > 0]``.

Every other shape is treated as data and evaluated once.
"""

from collections.abc import Collection

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from autorep.graph.evaluation import has_unknown_length, infer_symbolic_shape
from autorep.graph.traversal import (
    Tensor,
    get_inputs,
    get_op,
    get_operands,
    is_shape,
    substitute_variables,
    traverse_postorder,
)


class DynamicShape(Shape):
    """A shape that `is_shape` does not match, so that it is recomputed at each evaluation."""


def mark_dynamic_shapes(expressions: list[Tensor], symbols: Collection[Tensor]) -> list[Tensor]:
    """Replace each shape that depends on the values of ``symbols`` by a `DynamicShape`."""
    variables = list(traverse_postorder(expressions, get_inputs))
    shape_ancestors = set(
        ancestors([variable.owner.inputs[0] for variable in variables if is_shape(variable)])
    )
    varying: set[Variable] = set(symbols)
    variables_with_dynamic_shape: set[Variable] = set()
    replacements = {}
    for variable in variables:
        if is_shape(variable) and variable.owner.inputs[0] in variables_with_dynamic_shape:
            shape = DynamicShape()(variable.owner.inputs[0])
            op = get_op(variable)
            replacements[variable] = shape[op.i] if isinstance(op, Shape_i) else shape
            varying.add(variable)
        elif varying.intersection(get_operands(variable)):
            varying.add(variable)
            if variable not in shape_ancestors or not has_unknown_length(variable):
                continue
            has_dynamic_input = not variables_with_dynamic_shape.isdisjoint(get_inputs(variable))
            if has_dynamic_input or has_dynamic_shape(variable, varying):
                variables_with_dynamic_shape.add(variable)
    return substitute_variables(expressions, replacements) if replacements else expressions


def has_dynamic_shape(variable: Variable, varying: set[Variable]) -> bool:
    """Return whether the shape of ``variable`` can depend on the values of ``varying`` inputs."""
    node = variable.owner
    input_shapes = [
        [pt.lscalar() for _ in getattr(operand.type, "shape", ())] for operand in node.inputs
    ]
    shape = infer_symbolic_shape(variable, input_shapes)
    if shape is None:
        return not any(isinstance(operand.type, RandomType) for operand in node.inputs)
    dependencies = set(traverse_postorder(shape))
    # An op that cannot infer its shape, such as a while loop, returns the shape of its own output.
    is_self_referential = any(
        is_shape(dependency) and dependency.owner.inputs[0].owner is node
        for dependency in dependencies
    )
    return is_self_referential or not varying.isdisjoint(dependencies)
