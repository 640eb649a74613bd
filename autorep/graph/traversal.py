"""Traversal and substitution of PyTensor graphs. Both are iterative, so depth is unlimited."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.scalar import ScalarOp
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.variable import TensorVariable

Tensor = TensorVariable
# PyTensor's rewrites and configuration are global to the process.
GRAPH_LOCK = threading.RLock()


def get_op(variable: Variable) -> Op | None:
    return variable.owner.op if variable.owner else None


def get_scalar_op(variable: Variable) -> ScalarOp | None:
    """Return the scalar op of an `Elemwise` output, or None for any other variable."""
    op = get_op(variable)
    return op.scalar_op if isinstance(op, Elemwise) else None


def is_shape(variable: Variable) -> bool:
    """Return whether ``variable`` is a shape that is constant during a run."""
    return type(get_op(variable)) in (Shape, Shape_i)


def has_float_dtype(variable: Variable) -> bool:
    return getattr(variable.type, "dtype", "").startswith("float")


def get_inputs(variable: Variable) -> Sequence[Variable]:
    return variable.owner.inputs if variable.owner else ()


def get_operands(variable: Variable) -> Sequence[Variable]:
    """Return the inputs whose values ``variable`` depends on. A constant shape has none."""
    return variable.owner.inputs if variable.owner and not is_shape(variable) else ()


def traverse_postorder[T](
    roots: Iterable[T], get_children: Callable[[T], Sequence[T]] = get_operands
) -> Iterator[T]:
    """Yield each item that is reachable from ``roots`` once, after its children.

    The order is depth-first and left to right, unlike that of PyTensor's ``walk_toposort``. It is
    also lazy, so ``get_children`` can depend on the items that were already yielded.
    """
    visited = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, is_expanded = stack.pop()
        if is_expanded:
            yield item
        elif item not in visited:
            visited.add(item)
            stack.append((item, True))
            stack.extend((child, False) for child in reversed(get_children(item)))


def find_dependents(sources: Iterable[Variable], roots: Iterable[Variable]) -> set[Variable]:
    """Return ``sources`` and each variable of the graph of ``roots`` that depends on them."""
    dependents = set(sources)
    for variable in traverse_postorder(roots):
        if not dependents.isdisjoint(get_operands(variable)):
            dependents.add(variable)
    return dependents


def substitute_variables(
    roots: Sequence[Variable], definitions: Mapping[Variable, Variable]
) -> list[Variable]:
    """Return ``roots`` with each key of ``definitions`` replaced by its value.

    Unlike in PyTensor's ``graph_replace``, the definitions are substituted into one another too.
    The original graphs are not modified, and the result shares its unaffected nodes with them.
    """

    def get_children(variable: Variable) -> Sequence[Variable]:
        return [definitions[variable]] if variable in definitions else get_inputs(variable)

    replacements: dict[Variable, Variable] = {}
    for variable in traverse_postorder(roots, get_children):
        if variable in definitions:
            replacements[variable] = replacements[definitions[variable]]
        elif variable.owner is None:
            replacements[variable] = variable
        elif variable not in replacements:
            node = variable.owner
            new_inputs = [replacements[old_input] for old_input in node.inputs]
            if any(new is not old for new, old in zip(new_inputs, node.inputs, strict=True)):
                node = node.clone_with_new_inputs(new_inputs)
            for old_output, new_output in zip(variable.owner.outputs, node.outputs, strict=True):
                if old_output not in definitions:
                    replacements[old_output] = new_output
    return [replacements[root] for root in roots]


def apply_to_groups(
    rewrite: Callable[[list[Variable]], Sequence[Variable]], groups: Sequence[Sequence[Variable]]
) -> list[list[Variable]]:
    """Apply ``rewrite`` to all ``groups`` in one call, so that their common nodes stay shared."""
    results = iter(rewrite([variable for group in groups for variable in group]))
    return [[next(results) for _ in group] for group in groups]
