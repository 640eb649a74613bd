"""Tracing of a free variable ``z`` through the ops that are elementwise linear in it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from autorep.effects.algebra import is_nonnegative
from autorep.graph.indexing import (
    NO_INDEX,
    broadcast_indices,
    enumerate_elements,
    get_moved_inputs,
    is_identity_op,
    propagate_indices,
)
from autorep.graph.model_graph import FreeVariable, ModelGraph
from autorep.graph.traversal import Tensor, get_op, get_operands, get_scalar_op, traverse_postorder

ANY_INDEX = -2  # marks an unused element of z, for which every index is valid
_MAX_TRACE_STEPS = 2000


class Alias(NamedTuple):
    """A Deterministic that has one element for each element of ``z``."""

    name: str
    element_indices: np.ndarray  # for each element of the Deterministic, its flat index in z


@dataclass(frozen=True, eq=False)
class LinearPath:
    """The operations that lead from ``z`` to ``variable``."""

    variable: Tensor
    # For each element of `variable`, the flat index of the element of z that it is linear in.
    element_indices: np.ndarray
    accepts_multipliers: bool  # whether the next multiplier is part of the scale
    # For each (multiplier, exponent), the index of the element that multiplies each element of z.
    multipliers: dict[tuple[Tensor, int], np.ndarray] = field(default_factory=dict)
    offset: Tensor | None = None  # the first term added after scaling, in the layout of z
    other_terms: tuple[Tensor, ...] = ()  # every other term that is added or subtracted
    raw_offset: Tensor | int = 0  # the term added to z before scaling
    aliases: tuple[Alias, ...] = ()  # the most recent first
    has_signed_multiplier: bool = False
    end_node: Apply | None = None  # the client of `variable` that is not elementwise linear

    @property
    def used_indices(self) -> np.ndarray:
        """The valid entries of ``element_indices``, with repetitions."""
        return self.element_indices[self.element_indices >= 0]


class ClientIndex:
    """For each variable in the model's distributions and Potentials, the nodes that use it."""

    def __init__(self, graph: ModelGraph) -> None:
        self.graph = graph
        outputs = [term for name, term in graph.likelihoods.items() if name not in graph.observed]
        outputs += [variable.distribution for variable in graph.free_variables]
        outputs += graph.observed.values()
        self.outputs = set(outputs)
        # The inner dicts are ordered sets.
        self.clients: dict[Variable, dict[Apply, None]] = defaultdict(dict)
        for variable in traverse_postorder(outputs):
            for operand in get_operands(variable):
                self.clients[operand][variable.owner] = None
        self.deterministic_names: dict[Variable, str] = {}
        for name, variable in graph.deterministics.items():
            while is_identity_op(get_op(variable)):
                variable = variable.owner.inputs[0]
            self.deterministic_names.setdefault(variable, name)


class LinearPathTracer:
    """Extends paths that start at the free variable ``z``."""

    def __init__(self, client_index: ClientIndex, z: FreeVariable) -> None:
        self.client_index = client_index
        self.graph = client_index.graph
        self.evaluator = self.graph.evaluator
        self.z = z
        self.element_count = math.prod(z.shape)

    def trace_paths(self, start: LinearPath) -> list[LinearPath]:
        """Return every maximal extension of ``start``; none if there are too many."""
        paths: list[LinearPath] = []
        stack = [start]
        for _ in range(_MAX_TRACE_STEPS):
            if not stack:
                return paths
            path = stack.pop()
            path = self._add_alias(path, path.variable)
            if path.variable in self.client_index.outputs:
                paths.append(path)
            for node in self.client_index.clients[path.variable]:
                extensions = self._extend_path(path, node)
                if extensions is None:
                    paths.append(self._end_path(path, node))
                else:
                    stack += [extension for extension in extensions if extension.used_indices.size]
        return []

    def is_permutation(self, indices: np.ndarray) -> bool:
        """Return whether ``indices`` has each flat index of ``z`` exactly once."""
        return indices.size == self.element_count and np.array_equal(
            np.sort(indices, axis=None), np.arange(self.element_count)
        )

    def add_multiplier(self, path: LinearPath, multiplier: Tensor, exponent: int) -> LinearPath:
        """Record the non-constant factors of ``multiplier ** exponent`` in ``path``."""
        for factor, indices in self._split_product(multiplier):
            indices = np.broadcast_to(indices, path.element_indices.shape)
            factor_indices = self._map_indices(path.element_indices, indices)
            if factor_indices is None:  # the factor differs between two uses of one group
                continue
            if is_nonnegative(factor, self.graph):
                multipliers = path.multipliers | {(factor, exponent): factor_indices}
                path = replace(path, multipliers=multipliers)
            else:
                path = replace(path, has_signed_multiplier=True)
        return path

    def align_tensor(self, tensor: Tensor, element_indices: np.ndarray) -> Tensor:
        """Rearrange ``tensor``, which broadcasts to ``element_indices``, to the layout of ``z``."""
        indices = broadcast_indices(tensor, element_indices.shape, self.evaluator)
        tensor_indices = self._map_indices(element_indices, indices)
        assert tensor_indices is not None, "`element_indices` must not repeat an element"
        return self.gather_elements(tensor, tensor_indices)

    def gather_elements(self, tensor: Tensor, indices: np.ndarray) -> Tensor:
        """Return ``tensor.flat[indices]`` in the layout of ``z``, and 1 for a negative index."""
        indices = indices.reshape(self.z.shape)
        for axis in range(indices.ndim):  # broadcast along constant axes, to compute fewer elements
            max_indices = indices.max(axis, keepdims=True)
            if ((indices == max_indices) | (indices == ANY_INDEX)).all():
                indices = max_indices
        if (indices < 0).any():
            return pt.concatenate([tensor.ravel(), pt.ones(1)])[np.maximum(indices, NO_INDEX)]
        padded = pt.atleast_Nd(tensor, n=indices.ndim)
        is_identity = np.array_equal(indices, enumerate_elements(padded, self.evaluator))
        broadcastable = tuple(length == 1 for length in indices.shape)
        if is_identity and padded.type.broadcastable == broadcastable:
            return padded
        return tensor.ravel()[indices]

    def _add_alias(self, path: LinearPath, variable: Variable) -> LinearPath:
        """Add ``variable`` to the aliases of ``path`` if it is a Deterministic with all of z."""
        name = self.client_index.deterministic_names.get(variable)
        if name is None or not self.is_permutation(path.element_indices):
            return path
        return replace(path, aliases=(Alias(name, path.element_indices), *path.aliases))

    def _end_path(self, path: LinearPath, node: Apply) -> LinearPath:
        output = node.outputs[0]
        # If `mu + tau * z` has no name, a unary function of it such as `exp` provides one.
        if not path.aliases and len(node.inputs) == 1 and get_scalar_op(output) is not None:
            path = self._add_alias(path, output)
        return replace(path, end_node=node)

    def _extend_path(self, path: LinearPath, node: Apply) -> list[LinearPath] | None:
        """Return a path to each output of ``node``, or None if the path ends at ``node``."""
        if path.variable in get_moved_inputs(node):
            input_indices = {path.variable: path.element_indices}
            return [
                replace(
                    path,
                    variable=output,
                    element_indices=propagate_indices(output, input_indices, self.evaluator),
                )
                for output in node.outputs
            ]
        output = node.outputs[0]
        op = get_scalar_op(output)
        operands = [operand for operand in node.inputs if operand is not path.variable]
        is_numerator = isinstance(op, ps.TrueDiv) and node.inputs[0] is path.variable
        is_linear = is_numerator or isinstance(op, ps.Mul | ps.Add | ps.Sub | ps.Neg | ps.Cast)
        if not is_linear or len(operands) != len(node.inputs) - 1:
            return None
        indices = np.broadcast_to(path.element_indices, self.evaluator.infer_shape(output))
        path = replace(path, variable=output, element_indices=indices)
        if isinstance(op, ps.Add | ps.Sub):
            is_addition = isinstance(op, ps.Add)
            if self._is_raw_offset(node):
                return [replace(path, raw_offset=operands[0] if is_addition else -operands[0])]
            if path.used_indices.size > self.element_count:
                return None
            return [self._add_terms(path, operands, is_addition)]
        if path.accepts_multipliers:
            for operand in operands:
                path = self.add_multiplier(path, operand, -1 if is_numerator else 1)
        return [path]

    def _is_raw_offset(self, node: Apply) -> bool:
        """Return whether ``node`` is ``z + c`` or ``z - c``, to which a scale may still apply.

        ``c`` may depend only on the parents of the prior of ``z``, as its mean does.
        """
        return (
            self.z.transform is None
            and len(node.inputs) == 2
            and node.inputs[0] is self.z.symbol
            and self.graph.find_parents(node.inputs[1])
            <= self.graph.find_parents(self.z.distribution)
            and self.evaluator.infer_shape(node.outputs[0]) == self.z.shape
        )

    def _add_terms(self, path: LinearPath, terms: list[Tensor], is_addition: bool) -> LinearPath:
        # In a sum such as sigma * (sqrt(1 - rho) * a + sqrt(rho) * b), sigma is part of the scale.
        if all(map(self._is_scaled_effect, terms)):
            return path
        path = replace(path, accepts_multipliers=False)
        if is_addition and path.offset is None and self.is_permutation(path.element_indices):
            return replace(path, offset=self.align_tensor(pt.add(*terms), path.element_indices))
        return replace(path, other_terms=(*path.other_terms, *terms))

    def _is_scaled_effect(self, term: Tensor) -> bool:
        """Return whether ``term`` is a multiple of a free variable with the shape of ``z``."""
        return isinstance(get_scalar_op(term), ps.Mul) and any(
            factor in self.graph.by_symbol and self.graph.by_symbol[factor].shape == self.z.shape
            for factor, _ in self._split_product(term)
        )

    def _split_product(self, product: Tensor) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Yield each non-constant factor, with its flat index at each element of ``product``."""
        if not self.graph.find_parents(product):
            return
        moved_inputs = get_moved_inputs(product.owner) if product.owner else []
        if len(moved_inputs) == 1:
            for factor, indices in self._split_product(moved_inputs[0]):
                yield factor, propagate_indices(product, {moved_inputs[0]: indices}, self.evaluator)
        elif isinstance(get_scalar_op(product), ps.Mul):
            for operand in product.owner.inputs:
                for factor, indices in self._split_product(operand):
                    yield factor, np.broadcast_to(indices, self.evaluator.infer_shape(product))
        else:
            yield product, enumerate_elements(product, self.evaluator)

    def _map_indices(
        self, element_indices: np.ndarray, other_indices: np.ndarray
    ) -> np.ndarray | None:
        """Return the entry of ``other_indices`` for each element of z; None if it is not unique."""
        is_used = element_indices >= 0
        keys = element_indices[is_used]
        mapping = np.full(self.element_count, ANY_INDEX)
        mapping[keys] = other_indices[is_used]
        return mapping if np.array_equal(mapping[keys], other_indices[is_used]) else None
